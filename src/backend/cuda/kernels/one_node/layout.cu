#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_layout, stage::Layout, OneNode)
SHUTTLE_KERNEL(shuttle_list_experts, stage::ListExperts, OneNode)
SHUTTLE_KERNEL(shuttle_spread_weights, stage::SpreadWeights, OneNode)

}  // namespace shuttle::cuda_backend
