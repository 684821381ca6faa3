// What the low-latency kernels share. They last a few microseconds, of which one would go to the
// gap between kernels, so from sm_90 on each is launched while the one before it still runs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/device/low_latency_mover.cuh"
#include "backend/cuda/kernels.hpp"
#include "protocol/state/context.hpp"

namespace shuttle::gpu::low_latency {

/// Until `await_previous_kernel` the stream's earlier work may still be running, so a kernel can
/// only ask L2, which is coherent, for the bookkeeping that it will read first. The experts'
/// weights have usually pushed that out. Each block asks for its own lines.
__device__ inline void prefetch(const void* start, std::size_t bytes) {
  constexpr unsigned kStep = 64;
  const unsigned offset = (threadIdx.x * gridDim.x + blockIdx.x) * kStep;
  if (offset < bytes) protocol::prefetch(static_cast<const std::byte*>(start) + offset);
}

/// For a receive, which cannot yet know which of the manifests is its own.
__device__ inline void prefetch_inbox(const protocol::Context& context, int counts) {
  protocol::Inbox& inbox = context.inbox();
  prefetch(&inbox.sent, context.neighbours() * sizeof(protocol::Signal));
  if (context.spans_nodes()) return;
  for (const protocol::Manifest& manifest : inbox.manifests) {
    prefetch(&manifest.briefs, context.ranks * sizeof(protocol::Brief));
    prefetch(&manifest.counts, counts * sizeof(std::int32_t));
  }
}

__device__ inline void prefetch_state(const protocol::Context& context) {
  prefetch(&context.state(), offsetof(protocol::State, reason));
}

inline Kernel kernel_of(const void* entry, const char* name) {
  return {entry, name, kThreads, 0, /*starts_early=*/true};
}

}  // namespace shuttle::gpu::low_latency
