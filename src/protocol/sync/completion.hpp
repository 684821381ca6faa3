// How a call ends: its last block, and the word to its neighbours that their memory is free.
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
  if (leads(block)) {
    last = state.blocks_ended.arrive() == block.count() - 1;
    if (last) state.blocks_ended.write(0);
  }
  return !block.all(!last);
}

/// Tells every neighbour that this rank has finished with their memory. A failed rank never says
/// so.
template <Team T>
SHUTTLE_HD void post_done(const T& team, const Call& call) {
  const Context& context = call.context();
  for (const int step : share(team, context.neighbours())) {
    if (call.failed()) continue;
    context.inbox(context.staggered_place(step)).done[context.place()].post(call.epoch());
  }
}

/// Waits until every neighbour has finished with this rank's memory. False if the call has failed.
template <Team T>
SHUTTLE_HD bool await_done(const T& team, const Call& call) {
  const Context& context = call.context();
  Patience patience;
  bool healthy = !call.failed();
  const int lag = SHUTTLE_FAULT(stale_done_accepted) ? 1 : 0;
  for (const int place : share(team, context.neighbours())) {
    while (healthy && place != context.place() &&
           !context.inbox().done[place].reached(call.epoch() - lag)) {
      healthy = patience.keep_waiting(call, context.neighbour(place), Phase::kDone);
    }
  }
  return team.all(healthy);
}

/// Adds what this thread counted to the rank's bytes between ranks.
SHUTTLE_HD void count_traffic(const Context& context, std::uint64_t bytes) {
  if (bytes != 0) context.state().bytes_between_ranks.add(bytes);
}

}  // namespace shuttle::protocol
