#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_plan, stage::Plan, OneNode)

}  // namespace shuttle::cuda_backend
