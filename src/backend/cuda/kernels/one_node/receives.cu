#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_combine_receive, stage::CombineReceive, Unmasked<Quantization::kNone>)
SHUTTLE_KERNEL(shuttle_combine_receive_fp8, stage::CombineReceive, Unmasked<Quantization::kPlain>)
SHUTTLE_KERNEL(shuttle_combine_receive_logfmt, stage::CombineReceive,
               Unmasked<Quantization::kLogFmt>)
SHUTTLE_KERNEL(shuttle_dispatch_receive, stage::DispatchReceive, Unmasked<Quantization::kNone>)

}  // namespace shuttle::cuda_backend
