// The stage that stands in for a call which the host found invalid. It waits for no peer's call.
#pragma once

#include "protocol/sync/catch_up.hpp"
#include "protocol/sync/rejoin.hpp"
#include "protocol/sync/wait.hpp"

namespace shuttle::protocol {

struct RefuseArgs {
  Operation operation;
  Reason reason;
};

/// What a refusal signals to a peer. It grows with the call's sequence number, and is odd if that
/// peer is masked, in which case this rank may have made earlier calls without it.
SHUTTLE_HD std::uint64_t refusal_mark(std::uint64_t sequence, bool masked = false) {
  return 2 * sequence + (masked ? 1 : 0);
}

namespace detail {

SHUTTLE_HD std::uint64_t mark_for(const Context& context, int peer, std::uint64_t sequence) {
  return refusal_mark(sequence, context.state().masked[peer].read() != 0);
}

/// A peer that is still in a call which it missed must not take the refusal for that call's.
template <Team T>
SHUTTLE_HD void catch_up_unmasked(const T& team, const Context& context) {
  const Call next(context, Operation::kLowLatencyDispatch);
  if (!context.masking() || next.failed()) return;
  for (const int peer : share(team, context.ranks)) {
    if (!context.masked(peer)) catch_up(next, peer);
  }
}

/// Raises this rank's refusal bell, on every rank that it writes to, to its mark. The flush keeps
/// that behind the rank's earlier calls, which it must not be taken for, and frees the last
/// refusal's text.
SHUTTLE_HD void refuse_across_nodes(const Context& context, const RefuseArgs& args,
                                    std::uint64_t sequence) {
  const Call call(context, Operation::kPlan);
  if (call.failed() || !await_delivery(call)) return;
  const NetworkView& network = context.network();
  const std::int64_t offset = network.layout.reason(context.node());
  auto& reason = network.at<SharedReason>(context.place(), offset);
  for (const int i : below(kReasonWords)) reason[i].write(args.reason[i]);

  for (const int peer : below(context.ranks)) {
    if (!context.writes_to(peer)) continue;
    const bool on_rail = context.place_of(peer) == context.place();
    const std::uint64_t mark = mark_for(context, peer, sequence);
    // A chime holds only so much, so the bell may get to the mark in steps. Only the first can be
    // odd, and with masks they land in order: each value on the way has the mark's parity.
    for (std::uint64_t& rung = context.state().network.refused[peer]; rung < mark;) {
      const std::uint64_t left = mark - rung;
      const auto amount = lesser<std::uint64_t>(left, Chime::kAmounts - 2 + left % 2);
      rung += amount;
      const Chime chime =
          Chime::of(network.layout.refusal_bell(context.rank), static_cast<int>(amount));
      const int bytes = on_rail && rung == mark ? sizeof(SharedReason) : 0;
      call.send({peer, bytes, offset, offset, chime, /*fenced=*/context.masking()});
    }
  }
}

}  // namespace detail

/// A refusal takes a sequence number but no epoch. Peers that make the call fail on seeing it; if
/// they all refuse it too, the numbers still agree and the next call goes ahead.
template <Team T>
SHUTTLE_HD void run_refuse(const T& team, const Context& context, const RefuseArgs& args) {
  State& state = context.state();
  if (leads(team)) skip_missed_calls(context, args.operation);
  team.sync();  // Every member must read the numbers that this leaves.
  const std::uint64_t sequence = state.epoch + state.sent + call_number(state.refusals) + 1;
  for (const int i : share(team, kReasonWords)) state.reason[i].write(args.reason[i]);
  detail::catch_up_unmasked(team, context);
  team.sync();  // The marks cover all of that, and all have read the count before it changes.
  for (const int place : share(team, context.neighbours())) {
    const std::uint64_t mark = detail::mark_for(context, context.neighbour(place), sequence);
    context.inbox(place).refused[context.place()].post(mark);
  }
  if (!leads(team)) return;
  if (context.spans_nodes()) detail::refuse_across_nodes(context, args, sequence);
  state.refusals = with_refusal(state.refusals, args.operation);
}

}  // namespace shuttle::protocol
