#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_deliver, stage::Deliver, OneNode)

}  // namespace shuttle::cuda_backend
