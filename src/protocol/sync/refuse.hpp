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

template <Variant V>
SHUTTLE_HD std::uint64_t mark_for(const Context<V>& context, int peer, std::uint64_t sequence) {
  return refusal_mark(sequence, context.state().masked[peer].read() != 0);
}

/// Signals the missed calls first. Otherwise a peer that is still in one of them would take this
/// refusal for that call's.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void catch_up_unmasked(const T& group, const Context<V>& context) {
  const Call next(context, Operation::kLowLatencyDispatch);
  if (!context.masking() || next.failed()) return;
  for (const int peer : strided(group, context.ranks)) {
    if (!context.masked(peer)) catch_up(next, peer);
  }
}

/// Raises this rank's refusal signal to its mark, on every rank that it puts to. It first waits for
/// the delivery of all earlier puts. So the refusal cannot overtake an earlier call and be taken
/// for that call's, and the last refusal's text is free to be overwritten.
template <Variant V>
SHUTTLE_HD void refuse_across_nodes(const Context<V>& context, const RefuseArgs& args,
                                    std::uint64_t sequence) {
  const Call call(context, Operation::kPlan);
  if (call.failed() || !await_delivery(call)) return;
  const NetworkView& network = context.network();
  const std::int64_t offset = network.layout.reason(context.node());
  auto& reason = network.at<SharedReason>(context.local_rank(), offset);
  for (const int i : range(kReasonWords)) reason[i].write(args.reason[i]);

  for (const int peer : range(context.ranks)) {
    if (!context.writes_to(peer)) continue;
    const bool on_rail = context.local_rank_of(peer) == context.local_rank();
    const std::uint64_t mark = mark_for(context, peer, sequence);
    // A SignalOp can add only so much, so the signal may reach the mark in steps. Only the first
    // step can be odd, and with masks they land in order, so each value on the way has the mark's
    // parity.
    for (std::uint64_t& signalled = context.state().network.refused[peer]; signalled < mark;) {
      const std::uint64_t left = mark - signalled;
      const auto amount = min<std::uint64_t>(left, SignalOp::kAmounts - 2 + left % 2);
      signalled += amount;
      const SignalOp signal_op =
          SignalOp::of(network.layout.refusal_signal(context.rank), static_cast<int>(amount));
      const int bytes = on_rail && signalled == mark ? sizeof(SharedReason) : 0;
      call.send({peer, bytes, offset, offset, signal_op, /*fenced=*/context.masking()});
    }
  }
}

}  // namespace detail

/// A refusal takes a sequence number but no epoch. Peers that make the call fail on seeing it; if
/// they all refuse it too, the numbers still agree and the next call goes ahead.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void run_refuse(const T& group, const Context<V>& context, const RefuseArgs& args) {
  State& state = context.state();
  if (is_leader(group)) skip_missed_calls(context, args.operation);
  group.sync();  // Every thread must read the numbers that this leaves.
  const std::uint64_t sequence = state.epoch + state.sent + call_number(state.refusals) + 1;
  SharedReason& reason = context.controls[context.local_rank()]->reason;
  for (const int i : strided(group, kReasonWords)) reason[i].write(args.reason[i]);
  detail::catch_up_unmasked(group, context);
  group.sync();  // The marks cover those stores, and all have read the count before it changes.
  for (const int local_rank : strided(group, context.local_ranks())) {
    const std::uint64_t mark = detail::mark_for(context, context.local_peer(local_rank), sequence);
    context.peer_signals(local_rank).refused[context.local_rank()].post(mark);
  }
  if (!is_leader(group)) return;
  if (context.spans_nodes()) detail::refuse_across_nodes(context, args, sequence);
  state.refusals = with_refusal(state.refusals, args.operation);
}

}  // namespace shuttle::protocol
