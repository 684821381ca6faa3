// Brings a rank's signals up to date on a peer that it has unmasked. This comes before the next
// call or refusal that it signals to that peer.
#pragma once

#include <cstdint>

#include "protocol/sync/call.hpp"

namespace shuttle::protocol {

/// Signals the calls that a peer missed while it was masked. They have no headers, so a peer that
/// is still in one of them takes no rows from this rank. Across nodes the put is fenced: otherwise
/// it could complete the count of an older call whose rows are still on their way.
template <Variant V>
SHUTTLE_HD void catch_up(const Call<V>& call, int peer) {
  const Context<V>& context = call.context();
  std::uint64_t& told = context.state().told[peer];
  const std::uint64_t last = call.epoch() - 1;
  if (told == last) return;
  if (context.same_node(peer)) {
    context.peer_signals(context.local_rank_of(peer)).sent[context.local_rank()].post(last);
  } else {
    for (std::uint64_t first = told + 1; first <= min(last, told + kStagingBuffers); ++first) {
      const int signal = context.network().layout.skipped_signal(first, context.rank);
      for (std::uint64_t left = (last - first) / kStagingBuffers + 1; left > 0;) {
        const auto amount = min<std::uint64_t>(left, SignalOp::kAmounts - 1);
        call.send({peer, 0, 0, 0, SignalOp::of(signal, static_cast<int>(amount)), /*fenced=*/true});
        left -= amount;
      }
    }
  }
  told = last;
}

}  // namespace shuttle::protocol
