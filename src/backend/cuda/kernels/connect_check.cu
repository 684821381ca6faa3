#include "backend/cuda/device/threads.cuh"
#include "backend/cuda/kernels.hpp"
#include "protocol/sync/connect_check.hpp"

namespace shuttle::cuda_backend {

extern "C" __global__ void __launch_bounds__(kWarpSize, 1)
    shuttle_connect_check(const __grid_constant__ protocol::KernelContext context,
                          const __grid_constant__ protocol::ConnectCheckArgs /*args*/) {
  protocol::run_connect_check(Warp{}, context);
}

Kernel connect_check_kernel() { return {SHUTTLE_ENTRY(shuttle_connect_check), kWarpSize, 0}; }

}  // namespace shuttle::cuda_backend
