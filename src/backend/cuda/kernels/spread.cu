#include "backend/cuda/device/moving_block.cuh"
#include "protocol/throughput/dispatch/spread.hpp"

namespace shuttle::cuda_backend {
namespace {

using protocol::throughput::SpreadScratch;

template <typename Mover>
__device__ __forceinline__ void spread_with(const protocol::Context& context,
                                            const protocol::throughput::DispatchArgs& args) {
  auto& shared = MovingBlock<Mover, SpreadScratch>::get();
  Mover mover(shared.storage[Warp::index()]);
  protocol::throughput::run_spread(Block<kMovingThreads<Mover>>{}, mover, context, args,
                                   shared.lists);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kMovingThreads<TmaMover>, 1)
    shuttle_spread_tma(const __grid_constant__ protocol::KernelContext context,
                       const __grid_constant__ protocol::throughput::DispatchArgs args) {
  spread_with<TmaMover>(context, args);
}

extern "C" __global__ void __launch_bounds__(kMovingThreads<VectorMover>, 1)
    shuttle_spread_vector(const __grid_constant__ protocol::KernelContext context,
                          const __grid_constant__ protocol::throughput::DispatchArgs args) {
  spread_with<VectorMover>(context, args);
}

Kernel spread_kernel(CopyPath path) {
  return path == CopyPath::kTma
             ? moving_kernel<TmaMover, SpreadScratch>(SHUTTLE_ENTRY(shuttle_spread_tma))
             : moving_kernel<VectorMover, SpreadScratch>(SHUTTLE_ENTRY(shuttle_spread_vector));
}

}  // namespace shuttle::cuda_backend
