#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_combine_send, stage::CombineSend, Unmasked<Quantization::kNone>)
SHUTTLE_KERNEL(shuttle_combine_send_fp8, stage::CombineSend, Unmasked<Quantization::kPlain>)
SHUTTLE_KERNEL(shuttle_combine_send_logfmt, stage::CombineSend, Unmasked<Quantization::kLogFmt>)
SHUTTLE_KERNEL(shuttle_gated_send, stage::GatedSend, OneNode)

}  // namespace shuttle::cuda_backend
