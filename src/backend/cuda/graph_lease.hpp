// A captured graph holds addresses in a communicator's memory, and can be replayed after that is
// gone. So the graph itself keeps the memory alive.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

namespace shuttle::cuda_backend {

/// Keeps `resources` until the graph that `stream` is capturing, and all its launches, have ended.
void lease_to_graph(cudaStream_t stream, std::shared_ptr<void> resources);

/// Releases what ended graphs held. CUDA announces their end on a thread that may not call CUDA.
void release_ended_leases() noexcept;

}  // namespace shuttle::cuda_backend
