#include "backend/cuda/device/threads.cuh"
#include "backend/cuda/kernels.hpp"
#include "protocol/sync/mask_changes.hpp"

namespace shuttle::cuda_backend {

extern "C" __global__ void __launch_bounds__(kWarpSize, 1)
    shuttle_masks(const __grid_constant__ protocol::KernelContext context,
                  const __grid_constant__ protocol::MaskArgs args) {
  protocol::run_masks(Warp{}, context, args);
}

Kernel masks_kernel() { return {SHUTTLE_ENTRY(shuttle_masks), kWarpSize, 0}; }

}  // namespace shuttle::cuda_backend
