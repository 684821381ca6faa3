// How a call ends: finding its last block, and the `done` signal that tells local peers that this
// rank has finished with their memory.
#pragma once

#include <cstdint>

#include "protocol/sync/wait.hpp"

namespace shuttle::protocol {

/// True in the one block that gets here last, which then sees all that the others did. No block
/// waits for another, so they need not be resident together.
template <Block B>
SHUTTLE_HD bool ends_last(const B& block, State& state) {
  block.sync();  // The leader's release must cover the whole block's accesses.
  if (block.count() == 1) return true;
  bool last = false;
  if (is_leader(block)) {
    last = state.blocks_ended.arrive() == block.count() - 1;
    if (last) state.blocks_ended.write(0);
  }
  return !block.all(!last);
}

/// Tells every local peer that this rank has finished with its memory. A failed rank never does.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void post_done(const T& group, const Call<V>& call) {
  const Context<V>& context = call.context();
  for (const int step : strided(group, context.local_ranks())) {
    if (call.failed()) continue;
    const int peer = context.staggered_local_rank(step);
    context.peer_signals(peer).done[context.local_rank()].post(call.epoch());
  }
}

/// Waits until every local peer has finished with this rank's memory. False if the call has failed.
template <ThreadGroup T, Variant V>
SHUTTLE_HD bool await_done(const T& group, const Call<V>& call) {
  const Context<V>& context = call.context();
  SpinWait spin_wait;
  bool healthy = !call.failed();
  const int lag = SHUTTLE_FAULT(stale_done_accepted) ? 1 : 0;
  for (const int local_rank : strided(group, context.local_ranks())) {
    while (healthy && local_rank != context.local_rank() &&
           !context.peer_signals().done[local_rank].reached(call.epoch() - lag)) {
      healthy = spin_wait.keep_waiting(call, context.local_peer(local_rank), Phase::kDone);
    }
  }
  return group.all(healthy);
}

/// Adds what this thread counted to the rank's bytes between ranks.
template <Variant V>
SHUTTLE_HD void count_traffic(const Context<V>& context, std::uint64_t bytes) {
  if (bytes != 0) context.state().bytes_between_ranks.add(bytes);
}

}  // namespace shuttle::protocol
