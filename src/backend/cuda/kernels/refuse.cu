#include "backend/cuda/device/threads.cuh"
#include "backend/cuda/kernels.hpp"
#include "protocol/sync/refuse.hpp"

namespace shuttle::cuda_backend {

constexpr int kRefuseThreads = 32;  // It writes a few hundred bytes.

extern "C" __global__ void __launch_bounds__(kRefuseThreads, 1)
    shuttle_refuse(const __grid_constant__ protocol::KernelContext context,
                   const __grid_constant__ protocol::RefuseArgs args) {
  protocol::run_refuse(Block<kRefuseThreads>{}, context, args);
}

Kernel refuse_kernel() { return {SHUTTLE_ENTRY(shuttle_refuse), kRefuseThreads, 0}; }

}  // namespace shuttle::cuda_backend
