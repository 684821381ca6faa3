#include "backend/cuda/kernels/low_latency/launch.cuh"
#include "protocol/low_latency/membership.hpp"

namespace shuttle::cuda_backend::low_latency {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    shuttle_membership(const __grid_constant__ protocol::LowLatencyContext context,
                       const __grid_constant__ stages::MembershipArgs args) {
  prefetch_peer_signals(context, 0);
  prefetch_state(context);
  stages::run_membership(Block<kThreads>{}, context, args);
}

Kernel membership_kernel() { return kernel_of(SHUTTLE_ENTRY(shuttle_membership)); }

}  // namespace shuttle::cuda_backend::low_latency
