// The start-up check of a port that has no proxy to make it: a rank adds to a signal on every peer
// that it will put to. The hosts then look for signals that are still zero.
#pragma once

#include "protocol/sync/call.hpp"

namespace shuttle::protocol {

struct ConnectCheckArgs {};

template <ThreadSet C, Variant V>
SHUTTLE_HD void run_connect_check(const C& threads, const Context<V>& context,
                                  const ConnectCheckArgs& /*args*/) {
  if (!context.spans_nodes()) return;
  const Call call(context, Operation::kPlan);
  const SignalOp signal_op = SignalOp::of(context.network().layout.connect_signal(context.rank));
  for (const int peer : strided(threads, context.ranks)) {
    if (context.writes_to(peer)) call.send({peer, 0, 0, 0, signal_op});
  }
}

}  // namespace shuttle::protocol
