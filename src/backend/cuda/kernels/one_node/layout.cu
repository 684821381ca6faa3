#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_layout, stage::Layout, OneNode)
SHUTTLE_KERNEL(shuttle_list_experts, stage::ListExperts, OneNode)

}  // namespace shuttle::cuda_backend
