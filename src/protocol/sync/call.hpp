// A call in progress: its epoch, where its headers lie, and how it fails.
#pragma once

#include <cstdint>

#include "protocol/base/thread_group.hpp"
#include "protocol/state/sequence.hpp"
#include "protocol/sync/abort.hpp"

namespace shuttle::protocol {

/// The puts of a low-latency call to one RDMA buffer add exactly this to their signal in total,
/// however many they are. So the signal tells that all have landed, in whatever order.
inline constexpr int kWholeCall = SignalOp::kAmounts - 1;

/// The value that a source's signal reaches when all of its call `epoch` has landed.
SHUTTLE_HD std::uint64_t whole_calls(std::uint64_t epoch) {
  return ceil_div<std::uint64_t>(epoch, kStagingBuffers) * kWholeCall;
}

template <Variant V>
class Call {
 public:
  /// The rank's next call. Each mode counts its own epochs. They advance only in the last block of
  /// a stage, so all threads read the same.
  SHUTTLE_HD Call(const Context<V>& context, Operation operation)
      : Call(context, operation,
             (is_low_latency(operation) ? context.state().sent : context.state().epoch) + 1) {}
  SHUTTLE_HD Call(const Context<V>& context, Operation operation, std::uint64_t epoch)
      : context_(&context), epoch_(epoch), operation_(operation) {}

  [[nodiscard]] SHUTTLE_HD const Context<V>& context() const { return *context_; }
  [[nodiscard]] SHUTTLE_HD std::uint64_t epoch() const { return epoch_; }
  [[nodiscard]] SHUTTLE_HD Operation operation() const { return operation_; }
  /// Its number among the calls of both modes.
  [[nodiscard]] SHUTTLE_HD std::uint64_t position() const {
    const State& state = context_->state();
    return epoch_ + (is_low_latency(operation_) ? state.epoch : state.sent);
  }
  /// See `state/sequence.hpp`.
  [[nodiscard]] SHUTTLE_HD std::uint64_t sequence() const {
    return position() + context_->state().refusals;
  }

  [[nodiscard]] SHUTTLE_HD CallPosition call_position() const {
    return {position(), tolerates_loss()};
  }

  /// Whether it masks a rank that is lost, and does not fail.
  [[nodiscard]] SHUTTLE_HD bool tolerates_loss() const {
    return context_->masking() && is_low_latency(operation_);
  }
  [[nodiscard]] SHUTTLE_HD bool ignores(int peer) const {
    return is_low_latency(operation_) && context_->masked(peer);
  }
  /// Whether a low-latency send goes to that peer. The membership stage has decided that for all
  /// blocks.
  [[nodiscard]] SHUTTLE_HD bool reaches(int peer) const {
    return !context_->masking() || context_->state().told[peer] == epoch_;
  }

  /// On one node.
  [[nodiscard]] SHUTTLE_HD HeaderMessage& header_message(int from, int to) const {
    return context_->peer_signals(to).header_slots[epoch_ % 2][from].header_message;
  }
  [[nodiscard]] SHUTTLE_HD HeaderMessage& header_message(int from) const {
    if (!context_->spans_nodes()) return header_message(from, context_->rank);
    return network().template at<HeaderMessage>(
        context_->local_rank_of(from),
        network().layout.header_message(epoch_, context_->node_of(from)));
  }
  /// The value that a header's network signal reaches in this call. Each parity has its own signal.
  [[nodiscard]] SHUTTLE_HD std::uint64_t headers_of_parity() const { return (epoch_ + 1) / 2; }

  /// On one node.
  [[nodiscard]] SHUTTLE_HD NodeHeaders& node_headers(int owner) const {
    return context_->peer_signals(owner).node_headers[epoch_ % kStagingBuffers];
  }
  /// Across nodes: where this rank writes its header for a peer, and where it reads that peer's.
  [[nodiscard]] SHUTTLE_HD NetHeader& net_header_for(int to) const {
    const RdmaLayout& layout = network().layout;
    return context_->same_node(to)
               ? network().template at<NetHeader>(
                     context_->local_rank_of(to),
                     layout.net_header(Side::kIn, epoch_, context_->rank))
               : network().template at<NetHeader>(context_->local_rank(),
                                                  layout.net_header(Side::kOut, epoch_, to));
  }
  [[nodiscard]] SHUTTLE_HD NetHeader& net_header(int from) const {
    return network().template at<NetHeader>(
        context_->ingress_local_rank(from),
        network().layout.net_header(Side::kIn, epoch_, context_->pair_index(from, context_->rank)));
  }
  [[nodiscard]] SHUTTLE_HD PackedHeader& packed_header_for(int to) const {
    return context_->spans_nodes() ? net_header_for(to).packed_header
                                   : node_headers(to).packed_headers[context_->rank];
  }
  [[nodiscard]] SHUTTLE_HD const PackedHeader& packed_header(int from) const {
    return context_->spans_nodes() ? net_header(from).packed_header
                                   : node_headers(context_->rank).packed_headers[from];
  }

  /// What the header of `from` says.
  [[nodiscard]] SHUTTLE_HD std::int64_t field(int from, Field field) const {
    return is_low_latency(operation_) ? packed_header(from)[field]
                                      : header_message(from).header[field];
  }
  /// Whether that header has arrived. In a low-latency call the rows have then arrived too, unless
  /// they travel in flagged packets.
  [[nodiscard]] SHUTTLE_HD bool opened(int from) const {
    const Context<V>& context = *context_;
    if (!is_low_latency(operation_)) {
      if (!context.spans_nodes()) return header_message(from).posted.reached(epoch_);
      const int signal = network().layout.header_signal(epoch_, context.node_of(from));
      return network().signals[context.local_rank_of(from)][signal].reached(headers_of_parity());
    }
    if (context.same_node(from)) {
      const bool stale = SHUTTLE_FAULT(stale_send_accepted) && epoch_ > 1;
      return context.peer_signals().sent[context.local_rank_of(from)].reached(stale ? epoch_ - 1
                                                                                    : epoch_);
    }
    if (context.flagged_packets()) return net_header(from).flag.epoch.reached(epoch_);
    Signal* signals = network().signals[context.ingress_local_rank(from)];
    const std::uint64_t skipped =
        context.masking() ? signals[network().layout.skipped_signal(epoch_, from)].read() : 0;
    return signals[network().layout.sent_signal(epoch_, from)].read() + skipped * kWholeCall >=
           whole_calls(epoch_);
  }

  /// For one thread.
  SHUTTLE_HD void record_call(const CallRecord& call_record) const {
    context_->state().flight_recorder.write(
        {epoch_, call_number(sequence()), now_ns(), call_record});
  }

  /// Whether this rank has failed, in this call or before.
  [[nodiscard]] SHUTTLE_HD bool failed() const { return context_->state().failed.read() != 0; }

  /// Fails this rank, if a local peer has failed. Returns whether it did.
  [[nodiscard]] SHUTTLE_HD bool abort_received() const {
    return context_->peer_signals().any_abort.reached(1) && poll_abort(*context_, call_position());
  }

  /// Fails this rank and tells every peer. Only the first fault counts.
  SHUTTLE_HD void raise(Fault fault) const {
    fault.reporter = context_->rank;
    fault.operation = operation_;
    broadcast_abort(*context_, position(), fault, reason_of(*context_, fault.culprit));
  }
  SHUTTLE_HD void reject(int peer) const { raise({.cause = Cause::kCorrupt, .culprit = peer}); }

  /// The port's `put` and `put_each`. If the port is stuck, the call fails.
  SHUTTLE_HD void send(const Put& request) const {
    if (!put(*context_, request)) blame_itself(Phase::kProxy);
  }
  template <Warp W, typename PutAt>
  SHUTTLE_HD void send_each(const W& warp, int count, PutAt put_at) const {
    if (!put_each(warp, *context_, count, put_at) && is_leader(warp)) {
      blame_itself(Phase::kProxy);
    }
  }

  /// For a wait past its deadline that needed no peer.
  SHUTTLE_HD void blame_itself(Phase phase) const {
    raise({.cause = Cause::kTimeout,
           .phase = phase,
           .culprit = context_->rank,
           .other_rank = context_->rank,
           .value = static_cast<std::int64_t>(context_->timeout_ns)});
  }

 private:
  [[nodiscard]] SHUTTLE_HD const NetworkView& network() const { return context_->network(); }

  const Context<V>* context_;
  std::uint64_t epoch_;
  Operation operation_;
};

}  // namespace shuttle::protocol
