#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_combine_send, stage::CombineSend, OneNodeWithoutMasks)

}  // namespace shuttle::cuda_backend
