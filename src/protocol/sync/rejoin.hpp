// How a rank that has made fewer low-latency calls than its peers gets back in step with them.
//
// Only the callers know that they are at the same point in the program, and they say so by all
// calling `rejoin`. A rank then sends its number of calls to each peer that it had left out, and
// that peer's next dispatch skips to that number. The peer is then in the same state as if it had
// made the missing calls with every rank masked, which the membership stage already handles.
#pragma once

#include <cstdint>
#include <utility>

#include "protocol/sync/call.hpp"

namespace shuttle::protocol {
namespace detail {

inline constexpr unsigned kRejoinBits = 16;

SHUTTLE_HD void write_rejoin_point(const State& state, RejoinPoint& point) {
  point.refusals.write(state.refusals);
  point.sent_and_rejoins.post(state.sent << kRejoinBits | state.rejoins);
}

/// What `peer` last told this rank, or null.
template <Variant V>
SHUTTLE_HD RejoinPoint* rejoin_point_of(const Context<V>& context, int peer) {
  if (context.same_node(peer))
    return &context.peer_signals().rejoin_points[context.local_rank_of(peer)];
  const NetworkView& network = context.network();
  if (!network.signals[context.local_rank()][network.layout.rejoin_signal(peer)].reached(1))
    return nullptr;
  return &network.at<RejoinPoint>(context.local_rank(), network.layout.rejoin_point(peer));
}

}  // namespace detail

/// For one thread. Unmasks every rank, and sends its rejoin point to those that it had left out.
template <Variant V>
SHUTTLE_HD void announce_rejoin(const Context<V>& context) {
  constexpr std::uint64_t kLongestDeliveryNanos = 500'000'000;
  State& state = context.state();
  const Call call(context, Operation::kLowLatencyDispatch);
  ++state.rejoins;
  state.just_rejoined = true;
  bool crossed = false;
  for (const int peer : range(context.ranks)) {
    const bool left_out = context.masked(peer) || state.told[peer] < state.sent;
    set_mask(context, peer, Mask::kNone);
    if (!left_out || peer == context.rank || call.failed()) continue;
    if (context.same_node(peer)) {
      PeerSignals& peer_signals = context.peer_signals(context.local_rank_of(peer));
      detail::write_rejoin_point(state, peer_signals.rejoin_points[context.local_rank()]);
      continue;
    }
    const NetworkView& network = context.network();
    const std::int64_t at = network.layout.rejoin_point(context.rank);
    if (!crossed)
      detail::write_rejoin_point(state, network.at<RejoinPoint>(context.local_rank(), at));
    crossed = true;
    call.send({peer, sizeof(RejoinPoint), at, at,
               SignalOp::of(network.layout.rejoin_signal(context.rank))});
  }
  // The callers' barrier must not overtake those puts. A peer that is gone never takes them, so the
  // wait is bounded.
  if (!context.spans_nodes() || !crossed || SHUTTLE_FAULT(barrier_overtakes_rejoin_point)) return;
  const std::uint64_t end = now_ns() + min(context.timeout_ns / 4, kLongestDeliveryNanos);
  std::uint64_t polls = 0;
  [[maybe_unused]] const bool landed = flush(context, [&](int /*peer*/) {
    back_off(++polls);
    return now_ns() < end;
  });
}

/// For one thread, before a low-latency send or a refusal takes its number. A combine belongs to a
/// dispatch from before the rejoin, as does any call in flight, so with either nothing is skipped.
template <Variant V>
SHUTTLE_HD void skip_missed_calls(const Context<V>& context, Operation operation) {
  State& state = context.state();
  if (!std::exchange(state.just_rejoined, false)) return;
  if (operation == Operation::kLowLatencyCombine || state.in_flight.read() != 0) return;
  for (const int peer : range(context.ranks)) {
    RejoinPoint* point = detail::rejoin_point_of(context, peer);
    const std::uint64_t word = point == nullptr ? 0 : point->sent_and_rejoins.read();
    const std::uint64_t sent = word >> detail::kRejoinBits;
    const bool any_rejoin = SHUTTLE_FAULT(point_of_another_rejoin_used);
    if ((static_cast<std::uint16_t>(word) != state.rejoins && !any_rejoin) || sent <= state.sent) {
      continue;
    }
    // The marks of this rank's own refusals must stay behind its sequence number.
    const std::uint64_t refusals = point->refusals.read();
    if (sent + call_number(refusals) < state.sent + call_number(state.refusals)) continue;
    state.sent = sent;
    state.refusals = refusals;
  }
}

}  // namespace shuttle::protocol
