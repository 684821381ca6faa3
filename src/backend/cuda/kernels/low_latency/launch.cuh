// What the low-latency kernels share. They last a few microseconds, of which one would go to the
// gap between kernels, so from sm_90 on each is launched while the one before it still runs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/device/low_latency_mover.cuh"
#include "backend/cuda/kernels.hpp"
#include "protocol/state/context.hpp"

namespace shuttle::cuda_backend::low_latency {

/// Until `pdl_wait` the stream's earlier work may still be running, so a kernel can
/// only ask L2, which is coherent, for the bookkeeping that it will read first. The experts'
/// weights have usually pushed that out. Each block asks for its own lines.
__device__ inline void prefetch(const void* start, std::size_t bytes) {
  constexpr unsigned kStep = 64;
  const unsigned offset = (threadIdx.x * gridDim.x + blockIdx.x) * kStep;
  if (offset < bytes) protocol::prefetch(static_cast<const std::byte*>(start) + offset);
}

/// For a receive, which cannot yet know which of the manifests is its own.
__device__ inline void prefetch_peer_signals(const protocol::Context& context, int counts) {
  protocol::PeerSignals& peer_signals = context.peer_signals();
  prefetch(&peer_signals.sent, context.local_ranks() * sizeof(protocol::Signal));
  if (context.spans_nodes()) return;
  for (const protocol::NodeHeaders& node_headers : peer_signals.node_headers) {
    prefetch(&node_headers.packed_headers, context.ranks * sizeof(protocol::PackedHeader));
    prefetch(&node_headers.counts, counts * sizeof(std::int32_t));
  }
}

__device__ inline void prefetch_state(const protocol::Context& context) {
  prefetch(&context.state(), offsetof(protocol::State, reason));
}

inline Kernel kernel_of(const void* entry, const char* name) {
  return {entry, name, kThreads, 0, /*uses_pdl=*/true};
}

}  // namespace shuttle::cuda_backend::low_latency
