#include "backend/cuda/device/moving_block.cuh"
#include "protocol/throughput/dispatch/dispatch.hpp"

namespace shuttle::gpu {
namespace {

template <typename Mover>
using DispatchLists = TransferLists<Mover, protocol::DispatchScratch>;

template <typename Mover>
__device__ __forceinline__ void dispatch_with(const protocol::Context& context,
                                              const protocol::DispatchArgs& args) {
  auto& shared = MovingBlock<Mover, DispatchLists<Mover>>::get();
  Mover mover(shared.storage[Warp::place()]);
  protocol::run_dispatch(Block<kMovingThreads<Mover>>{}, mover, context, args, shared.lists.peers,
                         shared.lists.of_warp[Warp::place()]);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kMovingThreads<BulkMover>, 1)
    shuttle_dispatch_bulk(const __grid_constant__ protocol::KernelContext context,
                          const __grid_constant__ protocol::DispatchArgs args) {
  dispatch_with<BulkMover>(context, args);
}

extern "C" __global__ void __launch_bounds__(kMovingThreads<VectorMover>, 1)
    shuttle_dispatch_vector(const __grid_constant__ protocol::KernelContext context,
                            const __grid_constant__ protocol::DispatchArgs args) {
  dispatch_with<VectorMover>(context, args);
}

Kernel dispatch_kernel(CopyPath path) {
  return path == CopyPath::kBulk ? moving_kernel<BulkMover, DispatchLists<BulkMover>>(
                                       SHUTTLE_ENTRY(shuttle_dispatch_bulk))
                                 : moving_kernel<VectorMover, DispatchLists<VectorMover>>(
                                       SHUTTLE_ENTRY(shuttle_dispatch_vector));
}

}  // namespace shuttle::gpu
