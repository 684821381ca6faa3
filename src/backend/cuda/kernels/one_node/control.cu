// The kernels of one warp, which serve both modes.
#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_connect_check, stage::ConnectCheck, OneNode)
SHUTTLE_KERNEL(shuttle_masks, stage::Masks, OneNode)
SHUTTLE_KERNEL(shuttle_refuse, stage::Refuse, OneNode)

}  // namespace shuttle::cuda_backend
