// Each has the name of its kernel for one node without masks or a format, by which it is found.
#include "backend/cuda/kernels/kernel.cuh"

namespace shuttle::cuda_backend {

SHUTTLE_KERNEL(shuttle_membership, stage::Membership, AcrossNodes)
SHUTTLE_KERNEL(shuttle_dispatch_send, stage::DispatchSend, AcrossNodes)
SHUTTLE_KERNEL(shuttle_dispatch_receive, stage::DispatchReceive, AcrossNodes)
SHUTTLE_KERNEL(shuttle_gated_send, stage::GatedSend, AcrossNodes)
SHUTTLE_KERNEL(shuttle_combine_send, stage::CombineSend, AcrossNodes)
SHUTTLE_KERNEL(shuttle_combine_receive, stage::CombineReceive, AcrossNodes)
SHUTTLE_KERNEL(shuttle_connect_check, stage::ConnectCheck, AcrossNodes)
SHUTTLE_KERNEL(shuttle_masks, stage::Masks, AcrossNodes)
SHUTTLE_KERNEL(shuttle_refuse, stage::Refuse, AcrossNodes)

}  // namespace shuttle::cuda_backend
