// What a kernel with PDL does while the stream's earlier work may still be running. It can only ask
// L2, which is coherent, for the bookkeeping that it will read first. The experts' weights have
// usually pushed that out.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/stages.hpp"

namespace shuttle::cuda_backend {

/// Each block asks for its own lines.
__device__ inline void prefetch(const void* start, std::size_t bytes) {
  constexpr unsigned kStep = 64;
  const unsigned offset = (threadIdx.x * gridDim.x + blockIdx.x) * kStep;
  if (offset < bytes) protocol::prefetch(static_cast<const std::byte*>(start) + offset);
}

/// For a receive, which cannot yet know which of the NodeHeaders is its own.
__device__ void prefetch_peer_signals(const auto& context, int counts) {
  protocol::PeerSignals& peer_signals = context.peer_signals();
  prefetch(&peer_signals.sent, context.local_ranks() * sizeof(protocol::Signal));
  if (context.spans_nodes()) return;
  for (const protocol::NodeHeaders& node_headers : peer_signals.node_headers) {
    prefetch(&node_headers.packed_headers, context.ranks * sizeof(protocol::PackedHeader));
    prefetch(&node_headers.counts, counts * sizeof(std::int32_t));
  }
}

__device__ void prefetch_state(const auto& context) {
  prefetch(&context.state(), offsetof(protocol::State, failed) + sizeof(protocol::State::failed));
}

__device__ __forceinline__ void prefetch_for(protocol::stage::Membership, const auto& context,
                                             const auto& /*args*/) {
  prefetch_peer_signals(context, 0);
  prefetch_state(context);
}

__device__ __forceinline__ void prefetch_for(protocol::stage::DispatchSend, const auto& context,
                                             const auto& /*args*/) {
  prefetch_state(context);
}

__device__ __forceinline__ void prefetch_for(protocol::stage::DispatchReceive, const auto& context,
                                             const auto& args) {
  prefetch_peer_signals(context, args.routes.placement.experts + 2 * context.ranks);
  prefetch_state(context);
}

__device__ __forceinline__ void prefetch_for(protocol::stage::ReturnsRows, const auto& context,
                                             const auto& args) {
  const protocol::low_latency::Routes& routes = args.routes;
  prefetch(routes.summary, sizeof(*routes.summary));
  // A rank gets about as many rows as it sends.
  const int rows = protocol::min(2 * routes.tokens * routes.topk + 64, routes.max_rows);
  prefetch(routes.returns, rows * sizeof(*routes.returns));
  prefetch_state(context);
}

__device__ __forceinline__ void prefetch_for(protocol::stage::CombineReceive, const auto& context,
                                             const auto& args) {
  const protocol::low_latency::Routes& routes = args.routes;
  const std::size_t entries = static_cast<std::size_t>(routes.tokens) * routes.topk;
  prefetch(args.weights, entries * sizeof(float));
  // The ids follow the summary.
  prefetch(routes.summary, sizeof(*routes.summary) + entries * sizeof(std::int16_t));
  if (args.ids.data != nullptr) prefetch(args.ids.data, entries * (args.ids.wide ? 8 : 4));
  prefetch_peer_signals(context, 0);
  prefetch_state(context);
}

}  // namespace shuttle::cuda_backend
