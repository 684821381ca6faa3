#define SHUTTLE_WITHOUT_MASKS
#include "backend/cuda/kernels/low_latency/bodies.cuh"

namespace shuttle::cuda_backend::low_latency {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    shuttle_dispatch_receive(const __grid_constant__ protocol::LowLatencyContext context,
                             const __grid_constant__ stages::DispatchArgs args) {
  dispatch_receive(context, args);
}

Kernel dispatch_receive_kernel() { return kernel_of(SHUTTLE_ENTRY(shuttle_dispatch_receive)); }

}  // namespace shuttle::cuda_backend::low_latency
