#include "backend/cuda/device/moving_block.cuh"
#include "protocol/throughput/combine/combine.hpp"

namespace shuttle::gpu {
namespace {

template <typename Mover>
using CombineLists = TransferLists<Mover, protocol::CombineScratch>;

template <typename Mover>
__device__ __forceinline__ void combine_with(const protocol::Context& context,
                                             const protocol::CombineArgs& args) {
  auto& shared = MovingBlock<Mover, CombineLists<Mover>>::get();
  Mover mover(shared.storage[Warp::place()]);
  protocol::run_combine(Block<kMovingThreads<Mover>>{}, mover, context, args, shared.lists.peers,
                        shared.lists.of_warp[Warp::place()]);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kMovingThreads<BulkMover>, 1)
    shuttle_combine_bulk(const __grid_constant__ protocol::KernelContext context,
                         const __grid_constant__ protocol::CombineArgs args) {
  combine_with<BulkMover>(context, args);
}

extern "C" __global__ void __launch_bounds__(kMovingThreads<VectorMover>, 1)
    shuttle_combine_vector(const __grid_constant__ protocol::KernelContext context,
                           const __grid_constant__ protocol::CombineArgs args) {
  combine_with<VectorMover>(context, args);
}

Kernel combine_kernel(CopyPath path) {
  return path == CopyPath::kBulk ? moving_kernel<BulkMover, CombineLists<BulkMover>>(
                                       SHUTTLE_ENTRY(shuttle_combine_bulk))
                                 : moving_kernel<VectorMover, CombineLists<VectorMover>>(
                                       SHUTTLE_ENTRY(shuttle_combine_vector));
}

}  // namespace shuttle::gpu
