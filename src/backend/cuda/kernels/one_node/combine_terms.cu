#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_combine_terms_tma, stage::CombineTerms, OneNode, CopyPath::kTma)
SHUTTLE_KERNEL(shuttle_combine_terms_vector, stage::CombineTerms, OneNode, CopyPath::kVector)

}  // namespace shuttle::cuda_backend
