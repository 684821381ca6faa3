#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_balance, stage::Balance, OneNode)
SHUTTLE_KERNEL(shuttle_assign, stage::Assign, OneNode)

}  // namespace shuttle::cuda_backend
