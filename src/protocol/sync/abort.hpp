// How a fault reaches the host and every rank. A rank sends an abort message to its local peers and
// its rail peers, and each of those that is waiting passes it on in the same way.
#pragma once

#include <cstdint>

#include "protocol/sync/masks.hpp"
#include "protocol/sync/net_put.hpp"

namespace shuttle::protocol {

/// The text of the last call that `peer` refused.
template <Variant V>
SHUTTLE_HD SharedReason& reason_of(const Context<V>& context, int peer) {
  const int local_rank = context.local_rank_of(peer);
  if (context.same_node(peer)) return context.controls[local_rank]->reason;
  const NetworkView& network = context.network();
  return network.at<SharedReason>(local_rank, network.layout.reason(context.node_of(peer)));
}

namespace detail {

SHUTTLE_HD void write_abort(AbortMessage& abort_message, const HostStatus& record,
                            std::uint64_t position) {
  abort_message.fault = record.fault;
  for (const int i : range(record.fault.cause == Cause::kRefused ? kReasonWords : 0)) {
    abort_message.reason[i].write(record.reason[i]);
  }
  // A receive that had no send can be at position 0, which would read as no abort.
  abort_message.raised.post(max<std::uint64_t>(position, 1));
}

template <Variant V>
SHUTTLE_HD void put_abort_on_rail(const Context<V>& context, std::uint64_t position) {
  const NetworkView& network = context.network();
  const std::int64_t offset = network.layout.abort_message(context.node());
  write_abort(network.at<AbortMessage>(context.local_rank(), offset), *context.host_status,
              position);
  const SignalOp own = SignalOp::of(RdmaLayout::abort_signal(context.node()));
  for (const int step : range(context.nodes() - 1)) {
    // If the port is stuck, the other nodes time out.
    if (!put(context, along_rail(context, step, offset, sizeof(AbortMessage), own)) ||
        !put(context,
             along_rail(context, step, offset, 0, SignalOp::of(RdmaLayout::kAnyAbortSignal)))) {
      return;
    }
  }
}

}  // namespace detail

/// Fails this rank in the call at `position`, unless it has failed already. A rank that only heard
/// of the fault passes it on too: its local peers must know that it has stopped before its caller
/// is free to reuse the memory that they may still read.
template <Variant V>
SHUTTLE_COLD void broadcast_abort(const Context<V>& context, std::uint64_t position, Fault fault,
                                  SharedReason& reason) {
  if (context.state().failed.swap(1) != 0) return;
  HostStatus& host_status = *context.host_status;
  host_status.fault = fault;
  for (const int i : range(fault.cause == Cause::kRefused ? kReasonWords : 0)) {
    host_status.reason[i] = reason[i].read();
  }
  for (const int local_rank : range(context.local_ranks())) {
    PeerSignals& peer_signals = context.peer_signals(local_rank);
    detail::write_abort(peer_signals.abort_messages[context.local_rank()], host_status, position);
    peer_signals.any_abort.post(1);
  }
  context.state().flight_recorder.copy_to(host_status.flight_recorder, context.ranks);
  host_status.failed.post(1);
  if (context.spans_nodes()) detail::put_abort_on_rail(context, position);
  full_fence();  // Whoever sees a later write of this rank's also sees the abort message.
}

/// The call in which a rank looks for abort messages.
struct CallPosition {
  std::uint64_t position;
  bool tolerates_loss;  // Whether it goes on without a rank that is lost.
};

namespace detail {

/// Fails this rank if the message holds an abort for this call or an earlier one. A peer that
/// failed in a later call did its part of this one, which can still succeed.
template <Variant V>
SHUTTLE_HD bool accept_abort(const Context<V>& context, CallPosition here, int from,
                             AbortMessage& abort_message) {
  const std::uint64_t raised = abort_message.raised.read();
  if (raised == 0 || raised > here.position) return false;
  const Cause cause = abort_message.fault.cause;
  const bool lost = cause == Cause::kTimeout || cause == Cause::kEnded || cause == Cause::kAborted;
  if (here.tolerates_loss && (lost || context.masked(from))) {
    lose(context, from, Mask::kEnded);
    return false;
  }
  Fault fault = abort_message.fault;
  if (!fault.valid(context.ranks)) {
    fault = {.cause = Cause::kCorrupt,
             .operation = fault.operation,
             .culprit = from,
             .reporter = context.rank};
  }
  broadcast_abort(context, here.position, fault, abort_message.reason);
  return true;
}

}  // namespace detail

/// Fails this rank if a local peer has failed in this call or before, and returns whether it did.
template <Variant V>
SHUTTLE_HD bool accept_local_abort(const Context<V>& context, CallPosition here) {
  for (const int local_rank : range(context.local_ranks())) {
    if (detail::accept_abort(context, here, context.local_peer(local_rank),
                             context.peer_signals().abort_messages[local_rank]))
      return true;
  }
  return false;
}

/// The same, not inlined, so that it adds little code to a stage's own body.
template <Variant V>
SHUTTLE_COLD bool poll_abort(const Context<V>& context, CallPosition here) {
  return accept_local_abort(context, here);
}

/// The same for ranks of other nodes. It looks into the RDMA buffer of every local peer, since the
/// one that an abort message landed on may not be in a call.
template <Variant V>
SHUTTLE_HD bool accept_remote_abort(const Context<V>& context, CallPosition here) {
  const NetworkView& network = context.network();
  for (const int local_rank : range(context.local_ranks())) {
    if (here.tolerates_loss && context.masked(context.local_peer(local_rank))) continue;
    Signal* signals = network.signals[local_rank];
    for (const int node :
         range(signals[RdmaLayout::kAnyAbortSignal].reached(1) ? context.nodes() : 0)) {
      if (signals[RdmaLayout::abort_signal(node)].reached(1) &&
          detail::accept_abort(
              context, here, context.rank_at(node, local_rank),
              network.at<AbortMessage>(local_rank, network.layout.abort_message(node)))) {
        return true;
      }
    }
  }
  return false;
}

/// For one thread of a stage that leaves a failed call's results. It keeps the stage running until
/// the caller knows of the failure, so that no later work on the stream sees those results.
///
/// After a graph's replay no host code runs that could tell the caller. A captured stage therefore
/// runs until the watchdog has ended the process, unless the caller has aborted and so expects
/// invalid results.
template <Variant V>
SHUTTLE_COLD void hold_stream(const Context<V>& context) {
  constexpr std::uint64_t kLongestNanos = 20'000'000'000;  // The watchdog acts well before.
  constexpr std::uint64_t kPollsPerCheck = 256;            // Of the host's memory.
  HostStatus& host_status = *context.host_status;
  if (!(context.captured ? context.exits_on_graph_fault : context.holds_on_fault)) return;
  RelaxedWord& known = context.captured ? host_status.aborted : host_status.released;
  if (known.read() != 0) return;
  (context.captured ? host_status.halted : host_status.held)
      .post(context.launch + std::uint64_t{1});
  Counter<std::uint32_t>& over = context.state().hold_over[context.captured ? 1 : 0];
  const std::uint64_t end = now_ns() + kLongestStopNanos;
  const std::uint64_t end_if_running = host_status.running_ns.read() + kLongestNanos;
  for (std::uint64_t polls = 1; over.read() == 0; back_off(++polls)) {
    if (polls % kPollsPerCheck != 0) continue;
    if (known.read() != 0 || host_status.running_ns.read() > end_if_running || now_ns() > end)
      over.write(1);
  }
}

}  // namespace shuttle::protocol
