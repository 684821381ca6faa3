// How every low-latency receive starts and ends. It waits for the peers' sends, never their
// receives.
#pragma once

#include <cstdint>

#include "protocol/low_latency/staging_order.hpp"
#include "protocol/sync/handshake.hpp"

namespace shuttle::protocol::low_latency {

/// The receive of the call that holds a pending slot.
template <Variant V>
class Receive {
 public:
  SHUTTLE_HD Receive(const Context<V>& context, Operation operation, const CommonArgs& args)
      : args_(args),
        pending_slot_(context.state().pending_slots[args.pending_slot]),
        call_(context, operation, pending_slot_.epoch) {}

  [[nodiscard]] SHUTTLE_HD const Call<V>& call() const { return call_; }
  /// The staging buffer in which the rows of `source` lie.
  [[nodiscard]] SHUTTLE_HD std::byte* staging_buffer(int source) const {
    return call_.context().staging_buffer(call_.context().ingress_local_rank(source),
                                          call_.epoch());
  }

  /// Waits for every rank's send. False if the call has failed.
  template <Block B>
  [[nodiscard]] SHUTTLE_HD bool await_sends(const B& block) const {
    bool arrived = !is_leader(backwards(block)) || may_receive(is_index_block(block));
    arrived = block.all(arrived && await_headers(block, call_, is_index_block(block), args_.waits));
    if (!call_.context().flagged_packets())
      pdl_launch_dependents();  // With flags the rows are yet to be awaited.
    return arrived;
  }

  /// The same, unless the membership stage has done the waiting.
  template <Block B>
  [[nodiscard]] SHUTTLE_HD bool has_sends(const B& block) const {
    if (!call_.context().masking()) return await_sends(block);
    pdl_launch_dependents();
    return block.all(!call_.failed());
  }

  /// Whether all ranks made this call, with the handle that `handle()` names. All blocks come to
  /// the same answer. If they did, the call still fails if a thread has a `suspect` other than -1,
  /// with which it then calls `raise`. One barrier serves for both questions.
  template <ThreadGroup T, typename Handle, typename Raise>
  [[nodiscard]] SHUTTLE_HD bool headers_match(const T& group, Handle handle, int suspect,
                                              Raise raise) const {
    const Context<V>& context = call_.context();

    bool same = true;
    for (const int peer : strided(backwards(group), context.ranks)) {
      if (context.masked(peer)) continue;
      const PackedHeader theirs = call_.packed_header(peer);
      const std::uint64_t sequence = call_.packed_header(context.rank).sequence;
      const std::uint64_t id = handle();
      same &= theirs.fields == args_.fields && theirs.sequence == sequence && theirs.handle == id &&
              id != 0;
    }
    if (group.all(same && suspect < 0)) return true;
    if (group.all(same)) {
      if (suspect >= 0) raise(suspect);
      group.sync();  // The fault is on record before the leader holds the stream.
      return false;
    }
    if (!is_leader(group)) return false;
    const PackedHeader& mine = call_.packed_header(context.rank);
    if (mine.fields != args_.fields) {
      raise_out_of_order(call_);  // The pending slot is that of another call.
    } else if (mine.handle != handle()) {
      call_.raise({.cause = Cause::kStaleHandle, .culprit = context.rank});
    } else {
      call_.raise(diagnose(call_));
    }
    return false;
  }

  /// Fails the call if any thread has a suspect, and returns whether none has.
  template <ThreadGroup T>
  [[nodiscard]] SHUTTLE_HD bool accepts(const T& group, int suspect) const {
    if (suspect >= 0) call_.reject(suspect);
    return group.all(suspect < 0);
  }

  /// Frees the pending slot, and returns whether the call counts as received. A deadline can pass
  /// for one block and not for another, so the first block to call this decides for all.
  // NOLINTNEXTLINE(modernize-use-nodiscard): a combine has no use for the answer.
  SHUTTLE_HD bool settle(bool received) const {
    call_.context().state().in_flight.clear_bits(flight_bits(args_.pending_slot, call_.epoch()));
    const auto before = pending_slot_.status.replace(
        PendingSlot::kOpen, received ? PendingSlot::kReceived : PendingSlot::kLost);
    return before == PendingSlot::kOpen ? received : before == PendingSlot::kReceived;
  }

  /// For a block that gave up: whether the index block had all the sends and declared the call
  /// received. This block must then deliver its rows after all.
  template <ThreadGroup T>
  [[nodiscard]] SHUTTLE_HD bool overruled(const T& group) const {
    if (call_.context().masking()) return false;  // The membership stage decided for all.
    if (!group.all(!is_leader(group) || (settle(false) && staging_buffer_intact()))) return false;
    for (const int peer : strided(group, call_.context().ranks)) {
      // This needs no deadline: the index block has seen the signal, and this only acquires it.
      while (!call_.opened(peer)) back_off(0);
    }
    group.sync();
    return true;
  }

 private:
  /// A peer reuses the staging buffer only after this rank has sent two more calls.
  [[nodiscard]] SHUTTLE_HD bool staging_buffer_intact() const {
    return call_.context().state().sent <= call_.epoch() + 1;
  }

  /// Only the index block can detect a second receive of a call: it alone marks the pending slot as
  /// received, so another block may be seeing the mark of this very receive.
  [[nodiscard]] SHUTTLE_HD bool may_receive(bool index_block) const {
    const bool failed = call_.failed();
    const std::uint32_t status = pending_slot_.status.read();
    const bool timely =
        staging_buffer_intact() && !(index_block && status == PendingSlot::kReceived);
    if (call_.abort_received() || failed) return false;
    if (!timely) raise_out_of_order(call_);
    return timely;
  }

  const CommonArgs& args_;
  PendingSlot& pending_slot_;
  Call<V> call_;
};

}  // namespace shuttle::protocol::low_latency
