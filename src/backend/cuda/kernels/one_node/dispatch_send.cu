#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_dispatch_send, stage::DispatchSend, Unmasked<Quantization::kNone>)
SHUTTLE_KERNEL(shuttle_dispatch_send_fp8, stage::DispatchSend, Unmasked<Quantization::kPlain>)
SHUTTLE_KERNEL(shuttle_dispatch_send_fp8_power_of_two, stage::DispatchSend,
               Unmasked<Quantization::kPowerOfTwo>)
SHUTTLE_KERNEL(shuttle_dispatch_send_fp8_ue8m0, stage::DispatchSend, Unmasked<Quantization::kUe8m0>)
SHUTTLE_KERNEL(shuttle_dispatch_send_mxfp8, stage::DispatchSend, Unmasked<Quantization::kMxFp8>)
SHUTTLE_KERNEL(shuttle_dispatch_send_nvfp4, stage::DispatchSend, Unmasked<Quantization::kNvFp4>)

}  // namespace shuttle::cuda_backend
