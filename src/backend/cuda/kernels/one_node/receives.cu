#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_combine_receive, stage::CombineReceive, OneNodeWithoutMasks)
SHUTTLE_KERNEL(shuttle_dispatch_receive, stage::DispatchReceive, OneNodeWithoutMasks)

}  // namespace shuttle::cuda_backend
