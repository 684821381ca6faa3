// The low-latency kernels of a communicator that has masks.
#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_masking_dispatch_send, stage::DispatchSend, OneNode)
SHUTTLE_KERNEL(shuttle_masking_dispatch_receive, stage::DispatchReceive, OneNode)
SHUTTLE_KERNEL(shuttle_masking_combine_send, stage::CombineSend, OneNode)
SHUTTLE_KERNEL(shuttle_masking_combine_receive, stage::CombineReceive, OneNode)
SHUTTLE_KERNEL(shuttle_membership, stage::Membership, OneNode)

}  // namespace shuttle::cuda_backend
