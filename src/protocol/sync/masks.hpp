// Which peers a rank's low-latency calls leave out. Each rank keeps its own masks.
#pragma once

#include <cstdint>

#include "protocol/state/context.hpp"

namespace shuttle::protocol {

/// Copies the flight recorder to the host, at most once for the call at `position`.
template <Variant V>
SHUTTLE_HD void publish_flight_recorder(const Context<V>& context, std::uint64_t position) {
  State& state = context.state();
  if (state.flight_recorder_copied.swap(position) == position) return;
  state.flight_recorder.copy_to(context.host_status->flight_recorder, context.ranks);
}

template <Variant V>
SHUTTLE_HD void set_mask(const Context<V>& context, int peer, Mask mask) {
  const std::uint32_t masked = mask == Mask::kNone ? 0 : 1;
  context.state().masked[peer].write(masked);
  context.host_status->masks[peer].write(static_cast<std::uint64_t>(mask));
  if (context.spans_nodes() && context.network().port.has_proxy) {
    context.network().port.fifo().abandoned[peer].write(masked);
  }
}

/// Masks a peer that a call cannot count on. It ignores this rank itself, since a rank that has
/// failed also finds its own abort message.
template <Variant V>
SHUTTLE_COLD void lose(const Context<V>& context, int peer, Mask why) {
  if (peer == context.rank || context.masked(peer)) return;
  context.state().flight_recorder.copy_to(context.host_status->flight_recorder, context.ranks);
  set_mask(context, peer, why);
}

}  // namespace shuttle::protocol
