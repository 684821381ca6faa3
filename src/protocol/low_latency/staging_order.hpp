// The order of low-latency calls, and what their sends and receives share.
//
// Call n uses staging buffer n mod 4, and nothing tells a sender that the peer's buffer is free. It
// is free all the same:
// 1. A rank sends call n only after it has received n - 2.
// 2. That receive took every peer's signal of n - 2, which a call posts even with nothing to send.
// 3. By the first rule, the peer sent n - 2 only after it had received n - 4, the buffer's last
//    use.
//
// The host refuses a call that comes too soon. It does not see a graph's replays, so the stages
// check the same rule, by a *pending slot* that each call holds from its send to its receive.
#pragma once

#include <cstdint>

#include "protocol/low_latency/arguments.hpp"
#include "protocol/sync/completion.hpp"

namespace shuttle::protocol::low_latency {

/// The *index block* does a stage's bookkeeping. It is the last block, which has the fewest rows,
/// since rows are assigned from the first.
template <Block B>
SHUTTLE_HD bool is_index_block(const B& block) {
  return block.index() == block.count() - 1;
}

template <Variant V>
SHUTTLE_HD void raise_out_of_order(const Call<V>& call) {
  call.raise({.cause = Cause::kOutOfOrder, .culprit = call.context().rank});
}

/// A call's two bits in `State::in_flight`: its pending slot's and its staging buffer's.
SHUTTLE_HD std::uint32_t flight_bits(int pending_slot, std::uint64_t epoch) {
  return 1U << pending_slot | 1U << (kPendingSlots + epoch % kStagingBuffers);
}

/// The same on every rank, different for every dispatch, and never 0.
template <Variant V>
SHUTTLE_HD std::uint64_t handle_id(const Call<V>& call) {
  return (call.context().identity ^ call.epoch() << 1U) | 1U;
}

}  // namespace shuttle::protocol::low_latency
