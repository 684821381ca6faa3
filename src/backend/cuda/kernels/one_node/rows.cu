// The throughput kernels that move rows.
#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_combine_tma, stage::Combine, OneNode, CopyPath::kTma)
SHUTTLE_KERNEL(shuttle_combine_vector, stage::Combine, OneNode, CopyPath::kVector)
SHUTTLE_KERNEL(shuttle_dispatch_tma, stage::Dispatch, OneNode, CopyPath::kTma)
SHUTTLE_KERNEL(shuttle_dispatch_vector, stage::Dispatch, OneNode, CopyPath::kVector)

}  // namespace shuttle::cuda_backend
