// Each has the name of its kernel for one node, by which it is found.
#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_layout, stage::Layout, AcrossNodes)
SHUTTLE_KERNEL(shuttle_list_experts, stage::ListExperts, AcrossNodes)
SHUTTLE_KERNEL(shuttle_spread_weights, stage::SpreadWeights, AcrossNodes)
SHUTTLE_KERNEL(shuttle_balance, stage::Balance, AcrossNodes)
SHUTTLE_KERNEL(shuttle_assign, stage::Assign, AcrossNodes)
SHUTTLE_KERNEL(shuttle_plan, stage::Plan, AcrossNodes)
SHUTTLE_KERNEL(shuttle_dispatch_tma, stage::Dispatch, AcrossNodes, CopyPath::kTma)
SHUTTLE_KERNEL(shuttle_dispatch_vector, stage::Dispatch, AcrossNodes, CopyPath::kVector)
SHUTTLE_KERNEL(shuttle_deliver, stage::Deliver, AcrossNodes)
SHUTTLE_KERNEL(shuttle_combine_tma, stage::Combine, AcrossNodes, CopyPath::kTma)
SHUTTLE_KERNEL(shuttle_combine_vector, stage::Combine, AcrossNodes, CopyPath::kVector)
SHUTTLE_KERNEL(shuttle_combine_terms_tma, stage::CombineTerms, AcrossNodes, CopyPath::kTma)
SHUTTLE_KERNEL(shuttle_combine_terms_vector, stage::CombineTerms, AcrossNodes, CopyPath::kVector)

}  // namespace shuttle::cuda_backend
