#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_dispatch_send, stage::DispatchSend, OneNodeWithoutMasks)

}  // namespace shuttle::cuda_backend
