#include "backend/cuda/kernels/low_latency/launch.cuh"
#include "protocol/low_latency/membership.hpp"

namespace shuttle::gpu::low_latency {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    shuttle_muster(const __grid_constant__ protocol::LowLatencyContext context,
                   const __grid_constant__ stages::MusterArgs args) {
  prefetch_inbox(context, 0);
  prefetch_state(context);
  stages::run_muster(Block<kThreads>{}, context, args);
}

Kernel muster_kernel() { return kernel_of(SHUTTLE_ENTRY(shuttle_muster)); }

}  // namespace shuttle::gpu::low_latency
