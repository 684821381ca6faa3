#include "backend/cuda/device/threads.cuh"
#include "backend/cuda/kernels.hpp"
#include "protocol/throughput/layout.hpp"

namespace shuttle::cuda_backend {

constexpr int kLayoutThreads = 512;  // One per token.

extern "C" __global__ void __launch_bounds__(kLayoutThreads, 1)
    shuttle_layout(const __grid_constant__ protocol::KernelContext context,
                   const __grid_constant__ protocol::throughput::LayoutArgs args) {
  __shared__ protocol::throughput::LayoutScratch scratch;
  protocol::throughput::run_layout(Block<kLayoutThreads>{}, context, args, scratch);
}

Kernel layout_kernel() { return {SHUTTLE_ENTRY(shuttle_layout), kLayoutThreads, 0}; }

}  // namespace shuttle::cuda_backend
