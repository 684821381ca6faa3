// How every low-latency send starts and ends. It waits for nobody.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/low_latency/put_rows.hpp"
#include "protocol/low_latency/staging_order.hpp"
#include "protocol/sync/progress.hpp"

namespace shuttle::protocol::low_latency {

/// The start of a send. Its loads are in flight together, and all blocks read the same state: only
/// the last block to end changes any of it. If the rank fails meanwhile, nothing is signalled.
template <Variant V>
class Send {
 public:
  SHUTTLE_HD Send(const Context<V>& context, Operation operation, int pending_slot)
      : in_flight_(context.state().in_flight.read_cached()),
        failed_(context.state().failed.read_cached()),
        call_(context, operation),
        pending_slot_(pending_slot) {}

  [[nodiscard]] SHUTTLE_HD const Call<V>& call() const { return call_; }
  [[nodiscard]] SHUTTLE_HD bool allowed() const { return failed_ == 0 && in_order(); }
  /// Whether the pending slot is free, and the call before the last has been received.
  [[nodiscard]] SHUTTLE_HD bool in_order() const {
    return (in_flight_ & flight_bits(pending_slot_, call_.epoch() + kStagingBuffers - 2)) == 0;
  }

  /// For the index block. Writes the header for every rank, this one included, or fails a call that
  /// is out of order.
  template <ThreadSet C>
  SHUTTLE_HD void post_headers(const C& threads, std::uint64_t fields, std::uint64_t handle) const {
    const Context<V>& context = call_.context();
    for (const int peer : strided(threads, allowed() ? context.ranks : 0)) {
      if (call_.reaches(peer))
        call_.packed_header_for(peer) = {fields, call_.sequence(), handle, call_.epoch()};
    }
    if (is_leader(threads) && !in_order()) raise_out_of_order(call_);
  }

 private:
  std::uint32_t in_flight_;
  std::uint32_t failed_;
  Call<V> call_;
  int pending_slot_;
};

/// The bytes that each warp of a block sent to other ranks.
using Traffic = std::array<std::uint64_t, kMaxWarps>;

namespace detail {

/// For a block's first warp. The last block to arrive posts the signals, which cover the stores of
/// all blocks. It posts none unless every block's work is `complete`. It learns that from the count
/// of arrivals, and so without another round trip to memory.
template <Block B, Variant V>
SHUTTLE_HD void signal_if_last(const B& block, const Call<V>& call, int pending_slot,
                               bool complete) {
  constexpr int kIncomplete = 1 << 15;  // More than there are blocks.
  const Context<V>& context = call.context();
  State& state = context.state();
  const auto warp = block.warp();
  int arrivals = complete ? 1 : 1 + kIncomplete;
  const bool counts = is_leader(warp) && block.count() > 1;
  arrivals += warp.broadcast(counts ? state.blocks_ended.arrive(arrivals) : 0);
  if (arrivals % kIncomplete != block.count()) return;

  warp.sync();  // What the leader acquired now holds for the whole warp.
  const bool signals = arrivals < kIncomplete;
  if (signals && context.spans_nodes() && !context.flagged_packets()) put_net_headers(warp, call);
  for (const int step : strided(warp, signals ? context.local_ranks() : 0)) {
    const int local_rank = context.staggered_local_rank(step);
    if (call.reaches(context.local_peer(local_rank)))
      context.peer_signals(local_rank).sent[context.local_rank()].post(call.epoch());
  }
  warp.sync();  // The stores below come after the signals, which they would only delay.
  if (!is_leader(warp)) return;
  state.blocks_ended.write(0);
  state.in_flight.set_bits(flight_bits(pending_slot, call.epoch()));
  state.sent = call.epoch();
  state.pending_slots[pending_slot].epoch = call.epoch();
  state.pending_slots[pending_slot].status.write(PendingSlot::kOpen);
}

/// For a block's last thread.
template <Block B, Variant V>
SHUTTLE_HD void keep_records(const B& block, const Call<V>& call, const CallRecord& call_record,
                             bool complete, const Traffic& traffic) {
  std::uint64_t total = 0;
  for (int i = 0; i < warps_in_block(block); ++i) total += traffic[i];
  count_traffic(call.context(), total);
  if (is_index_block(block) && complete) call.record_call(call_record);
}

}  // namespace detail

/// Every block of a send ends here, each warp with the bytes that it `sent`.
template <Block B, Variant V>
SHUTTLE_HD void end_send(const B& block, const Call<V>& call, const CommonArgs& args, bool complete,
                         std::uint64_t sent, Traffic& traffic) {
  if (is_leader(block.warp())) traffic[warp_in_block(block)] = sent;
  // This barrier also makes the leader's release cover the whole block's stores.
  complete = block.all(complete);
  // Another warp keeps the records meanwhile. Its code comes last, since a jump over it would make
  // the signals wait for an instruction fetch. A block of one warp keeps them first, because a
  // stuck proxy can fail the call in `signal_if_last`.
  const bool records = is_leader(backwards(block));
  const bool lone = warps_in_block(block) == 1;
  if (records && lone) detail::keep_records(block, call, args.call_record, complete, traffic);
  if (warp_in_block(block) == 0) detail::signal_if_last(block, call, args.pending_slot, complete);
  if (records && !lone) detail::keep_records(block, call, args.call_record, complete, traffic);
}

}  // namespace shuttle::protocol::low_latency
