#include "backend/cuda/device/threads.cuh"
#include "backend/cuda/kernels.hpp"
#include "protocol/sync/connect_check.hpp"

namespace shuttle::gpu {

extern "C" __global__ void __launch_bounds__(kWarpSize, 1)
    shuttle_greet(const __grid_constant__ protocol::KernelContext context,
                  const __grid_constant__ protocol::GreetArgs /*args*/) {
  protocol::run_greet(Warp{}, context);
}

Kernel greet_kernel() { return {SHUTTLE_ENTRY(shuttle_greet), kWarpSize, 0}; }

}  // namespace shuttle::gpu
