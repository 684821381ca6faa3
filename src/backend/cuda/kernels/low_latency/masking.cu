// The low-latency kernels for one node with masks. Across nodes the usual ones serve.
#include "backend/cuda/kernels/low_latency/bodies.cuh"

namespace shuttle::cuda_backend::low_latency {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    shuttle_masking_dispatch_send(const __grid_constant__ protocol::LowLatencyContext context,
                                  const __grid_constant__ stages::DispatchArgs args) {
  dispatch_send(context, args);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    shuttle_masking_dispatch_receive(const __grid_constant__ protocol::LowLatencyContext context,
                                     const __grid_constant__ stages::DispatchArgs args) {
  dispatch_receive(context, args);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    shuttle_masking_combine_send(const __grid_constant__ protocol::LowLatencyContext context,
                                 const __grid_constant__ stages::CombineArgs args) {
  combine_send(context, args);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    shuttle_masking_combine_receive(const __grid_constant__ protocol::LowLatencyContext context,
                                    const __grid_constant__ stages::CombineArgs args) {
  combine_receive(context, args);
}

Kernels masking_kernels() {
  return {kernel_of(SHUTTLE_ENTRY(shuttle_masking_dispatch_send)),
          kernel_of(SHUTTLE_ENTRY(shuttle_masking_dispatch_receive)),
          kernel_of(SHUTTLE_ENTRY(shuttle_masking_combine_send)),
          kernel_of(SHUTTLE_ENTRY(shuttle_masking_combine_receive))};
}

}  // namespace shuttle::cuda_backend::low_latency
