// The stage that stands in for a call which the host found invalid. It waits for no peer's call.
#pragma once

#include "protocol/patience.hpp"

namespace shuttle::protocol {

struct RefuseArgs {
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
    // A chime holds only so much. The bell gets to the mark with the last of them to land.
    for (std::uint64_t& rung = context.state().network.refused[peer]; rung < mark;) {
      const auto amount = lesser<std::uint64_t>(mark - rung, Chime::kAmounts - 1);
      rung += amount;
      const Chime chime =
          Chime::of(network.layout.refusal_bell(context.rank), static_cast<int>(amount));
      const int bytes = on_rail && rung == mark ? sizeof(SharedReason) : 0;
      call.send({peer, bytes, offset, offset, chime});
    }
  }
}

}  // namespace detail

/// A refusal takes a sequence number but no epoch. Peers that make the call fail on seeing it; if
/// they all refuse too, the numbers still agree and the next call goes ahead.
template <Team T>
SHUTTLE_HD void run_refuse(const T& team, const Context& context, const RefuseArgs& args) {
  State& state = context.state();
  const std::uint64_t sequence = state.epoch + state.sent + state.refusals + 1;
  for (const int i : share(team, kReasonWords)) state.reason[i].write(args.reason[i]);
  team.sync();  // The signals cover the reason, and all have read the count before it changes.
  for (const int place : share(team, context.neighbours())) {
    const std::uint64_t mark = detail::mark_for(context, context.neighbour(place), sequence);
    context.inbox(place).refused[context.place()].post(mark);
  }
  if (!leads(team)) return;
  if (context.spans_nodes()) detail::refuse_across_nodes(context, args, sequence);
  ++state.refusals;
}

}  // namespace shuttle::protocol
