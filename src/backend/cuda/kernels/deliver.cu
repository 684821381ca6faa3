#include "backend/cuda/device/threads.cuh"
#include "backend/cuda/kernels.hpp"
#include "protocol/throughput/dispatch/deliver.hpp"

namespace shuttle::cuda_backend {

constexpr int kDeliverThreads =
    1024;  // Unpacking is bound by latency, so as many as a block can have.

extern "C" __global__ void __launch_bounds__(kDeliverThreads, 1)
    shuttle_deliver(const __grid_constant__ protocol::KernelContext context,
                    const __grid_constant__ protocol::throughput::DispatchArgs args) {
  protocol::throughput::run_deliver(Block<kDeliverThreads>{}, context, args);
}

Kernel deliver_kernel() { return {SHUTTLE_ENTRY(shuttle_deliver), kDeliverThreads, 0}; }

}  // namespace shuttle::cuda_backend
