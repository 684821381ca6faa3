// A call in progress: its epoch, its mail, and how it fails.
#pragma once

#include <cstdint>

#include "protocol/base/thread_group.hpp"
#include "protocol/state/sequence.hpp"
#include "protocol/sync/abort.hpp"

namespace shuttle::protocol {

/// The writes of a low-latency call to one dock raise their bell by this in all, however many they
/// are. So the bell tells that all have landed, in whatever order.
inline constexpr int kWholeCall = Chime::kAmounts - 1;

/// What a source's bell reaches when all of its low-latency call has landed.
SHUTTLE_HD std::uint64_t whole_calls(std::uint64_t epoch) {
  return ceil_div<std::uint64_t>(epoch, kAreas) * kWholeCall;
}

class Call {
 public:
  /// The rank's next call. Each mode counts its own epochs. They advance only in the last block of
  /// a stage, so all threads read the same.
  SHUTTLE_HD Call(const Context& context, Operation operation)
      : Call(context, operation,
             (is_low_latency(operation) ? context.state().sent : context.state().epoch) + 1) {}
  SHUTTLE_HD Call(const Context& context, Operation operation, std::uint64_t epoch)
      : context_(&context), epoch_(epoch), operation_(operation) {}

  [[nodiscard]] SHUTTLE_HD const Context& context() const { return *context_; }
  [[nodiscard]] SHUTTLE_HD std::uint64_t epoch() const { return epoch_; }
  [[nodiscard]] SHUTTLE_HD Operation operation() const { return operation_; }
  /// Its place among the calls of both modes.
  [[nodiscard]] SHUTTLE_HD std::uint64_t position() const {
    const State& state = context_->state();
    return epoch_ + (is_low_latency(operation_) ? state.epoch : state.sent);
  }
  /// See `sequence.hpp`.
  [[nodiscard]] SHUTTLE_HD std::uint64_t sequence() const {
    return position() + context_->state().refusals;
  }

  [[nodiscard]] SHUTTLE_HD Standpoint standpoint() const { return {position(), carries_on()}; }

  /// Whether it masks a rank that is lost, and does not fail.
  [[nodiscard]] SHUTTLE_HD bool carries_on() const {
    return context_->masking() && is_low_latency(operation_);
  }
  [[nodiscard]] SHUTTLE_HD bool ignores(int peer) const {
    return is_low_latency(operation_) && context_->masked(peer);
  }
  /// Whether a low-latency send goes to that peer. The roll call has settled it for all blocks.
  [[nodiscard]] SHUTTLE_HD bool reaches(int peer) const {
    return !context_->masking() || context_->state().told[peer] == epoch_;
  }

  /// On one node.
  [[nodiscard]] SHUTTLE_HD Letter& letter(int from, int to) const {
    return context_->inbox(to).letters[epoch_ % 2][from].letter;
  }
  [[nodiscard]] SHUTTLE_HD Letter& letter(int from) const {
    if (!context_->spans_nodes()) return letter(from, context_->rank);
    return network().at<Letter>(context_->place_of(from),
                                network().layout.letter(epoch_, context_->node_of(from)));
  }
  /// What the bell of a letter in a dock reaches.
  [[nodiscard]] SHUTTLE_HD std::uint64_t letters_of_parity() const { return (epoch_ + 1) / 2; }

  /// On one node.
  [[nodiscard]] SHUTTLE_HD Manifest& manifest(int owner) const {
    return context_->inbox(owner).manifests[epoch_ % kAreas];
  }
  /// Across nodes: where this rank writes its cover for a peer, and where it reads that peer's.
  [[nodiscard]] SHUTTLE_HD Cover& cover_for(int to) const {
    const DockLayout& layout = network().layout;
    return context_->is_neighbour(to)
               ? network().at<Cover>(context_->place_of(to),
                                     layout.cover(Side::kIn, epoch_, context_->rank))
               : network().at<Cover>(context_->place(), layout.cover(Side::kOut, epoch_, to));
  }
  [[nodiscard]] SHUTTLE_HD Cover& cover(int from) const {
    return network().at<Cover>(
        context_->landing_of(from),
        network().layout.cover(Side::kIn, epoch_, context_->berth(from, context_->rank)));
  }
  [[nodiscard]] SHUTTLE_HD Brief& brief_for(int to) const {
    return context_->spans_nodes() ? cover_for(to).brief : manifest(to).briefs[context_->rank];
  }
  [[nodiscard]] SHUTTLE_HD const Brief& brief(int from) const {
    return context_->spans_nodes() ? cover(from).brief : manifest(context_->rank).briefs[from];
  }

  /// What the header of `from` says.
  [[nodiscard]] SHUTTLE_HD std::int64_t term(int from, Term term) const {
    return is_low_latency(operation_) ? brief(from)[term] : letter(from).header[term];
  }
  /// Whether that header has come. With it have the rows of a low-latency call, unless eager.
  [[nodiscard]] SHUTTLE_HD bool opened(int from) const {
    const Context& context = *context_;
    if (!is_low_latency(operation_)) {
      if (!context.spans_nodes()) return letter(from).posted.reached(epoch_);
      const int bell = network().layout.letter_bell(epoch_, context.node_of(from));
      return network().bells[context.place_of(from)][bell].reached(letters_of_parity());
    }
    if (context.is_neighbour(from)) {
      const bool stale = SHUTTLE_FAULT(stale_send_accepted) && epoch_ > 1;
      return context.inbox().sent[context.place_of(from)].reached(stale ? epoch_ - 1 : epoch_);
    }
    if (context.eager()) return cover(from).tag.epoch.reached(epoch_);
    Signal* bells = network().bells[context.landing_of(from)];
    const std::uint64_t skipped =
        context.masking() ? bells[network().layout.skipped_bell(epoch_, from)].read() : 0;
    return bells[network().layout.sent_bell(epoch_, from)].read() + skipped * kWholeCall >=
           whole_calls(epoch_);
  }

  /// For one thread.
  SHUTTLE_HD void note_in_journal(const Outline& outline) const {
    context_->state().journal.write({epoch_, call_number(sequence()), now_ns(), outline});
  }

  /// Whether this rank has failed, in this call or before.
  [[nodiscard]] SHUTTLE_HD bool failed() const { return context_->state().failed.read() != 0; }

  /// Fails this rank, if a neighbour has failed. Returns whether it did.
  [[nodiscard]] SHUTTLE_HD bool alarmed() const {
    return context_->inbox().any_alarm.reached(1) && heed_neighbours(*context_, standpoint());
  }

  /// Fails this rank and tells every peer. Only the first fault counts.
  SHUTTLE_HD void raise(Fault fault) const {
    fault.reporter = context_->rank;
    fault.operation = operation_;
    sound_alarm(*context_, position(), fault, reason_of(*context_, fault.culprit));
  }
  SHUTTLE_HD void reject(int peer) const { raise({.cause = Cause::kCorrupt, .culprit = peer}); }

  /// The port's `put` and `put_each`. If it is stuck, the call fails.
  SHUTTLE_HD void send(const Write& write) const {
    if (!put(*context_, write)) blame_proxy();
  }
  template <Warp W, typename WriteAt>
  SHUTTLE_HD void send_each(const W& warp, int count, WriteAt write_at) const {
    if (!put_each(warp, *context_, count, write_at) && leads(warp)) {
      blame_proxy();
    }
  }

  SHUTTLE_HD void blame_proxy() const {
    raise({.cause = Cause::kTimeout,
           .phase = Phase::kProxy,
           .culprit = context_->rank,
           .other_rank = context_->rank,
           .value = static_cast<std::int64_t>(context_->timeout_ns)});
  }

 private:
  [[nodiscard]] SHUTTLE_HD const NetworkView& network() const { return context_->network(); }

  const Context* context_;
  std::uint64_t epoch_;
  Operation operation_;
};

}  // namespace shuttle::protocol
