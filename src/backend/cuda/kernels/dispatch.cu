#include "backend/cuda/device/moving_block.cuh"
#include "protocol/throughput/dispatch/dispatch.hpp"

namespace shuttle::cuda_backend {
namespace {

template <typename Mover>
using DispatchLists = TransferLists<Mover, protocol::throughput::DispatchScratch>;

template <typename Mover>
__device__ __forceinline__ void dispatch_with(const protocol::Context& context,
                                              const protocol::throughput::DispatchArgs& args) {
  auto& shared = MovingBlock<Mover, DispatchLists<Mover>>::get();
  Mover mover(shared.storage[Warp::index()]);
  protocol::throughput::run_dispatch(Block<kMovingThreads<Mover>>{}, mover, context, args,
                                     shared.lists.peers, shared.lists.of_warp[Warp::index()]);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kMovingThreads<TmaMover>, 1)
    shuttle_dispatch_tma(const __grid_constant__ protocol::KernelContext context,
                         const __grid_constant__ protocol::throughput::DispatchArgs args) {
  dispatch_with<TmaMover>(context, args);
}

extern "C" __global__ void __launch_bounds__(kMovingThreads<VectorMover>, 1)
    shuttle_dispatch_vector(const __grid_constant__ protocol::KernelContext context,
                            const __grid_constant__ protocol::throughput::DispatchArgs args) {
  dispatch_with<VectorMover>(context, args);
}

Kernel dispatch_kernel(CopyPath path) {
  return path == CopyPath::kTma
             ? moving_kernel<TmaMover, DispatchLists<TmaMover>>(SHUTTLE_ENTRY(shuttle_dispatch_tma))
             : moving_kernel<VectorMover, DispatchLists<VectorMover>>(
                   SHUTTLE_ENTRY(shuttle_dispatch_vector));
}

}  // namespace shuttle::cuda_backend
