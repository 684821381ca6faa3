#include "backend/cuda/device/moving_block.cuh"
#include "protocol/throughput/dispatch/spread.hpp"

namespace shuttle::gpu {
namespace {

using protocol::SpreadScratch;

template <typename Mover>
__device__ __forceinline__ void spread_with(const protocol::Context& context,
                                            const protocol::DispatchArgs& args) {
  auto& shared = MovingBlock<Mover, SpreadScratch>::get();
  Mover mover(shared.storage[Warp::place()]);
  protocol::run_spread(Block<kMovingThreads<Mover>>{}, mover, context, args, shared.lists);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kMovingThreads<BulkMover>, 1)
    shuttle_spread_bulk(const __grid_constant__ protocol::KernelContext context,
                        const __grid_constant__ protocol::DispatchArgs args) {
  spread_with<BulkMover>(context, args);
}

extern "C" __global__ void __launch_bounds__(kMovingThreads<VectorMover>, 1)
    shuttle_spread_vector(const __grid_constant__ protocol::KernelContext context,
                          const __grid_constant__ protocol::DispatchArgs args) {
  spread_with<VectorMover>(context, args);
}

Kernel spread_kernel(CopyPath path) {
  return path == CopyPath::kBulk
             ? moving_kernel<BulkMover, SpreadScratch>(SHUTTLE_ENTRY(shuttle_spread_bulk))
             : moving_kernel<VectorMover, SpreadScratch>(SHUTTLE_ENTRY(shuttle_spread_vector));
}

}  // namespace shuttle::gpu
