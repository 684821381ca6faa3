#include "backend/cuda/device/moving_block.cuh"
#include "protocol/throughput/combine/combine.hpp"

namespace shuttle::cuda_backend {
namespace {

template <typename Mover>
using CombineLists = TransferLists<Mover, protocol::throughput::CombineScratch>;

template <typename Mover>
__device__ __forceinline__ void combine_with(const protocol::Context& context,
                                             const protocol::throughput::CombineArgs& args) {
  auto& shared = MovingBlock<Mover, CombineLists<Mover>>::get();
  Mover mover(shared.storage[Warp::index()]);
  protocol::throughput::run_combine(Block<kMovingThreads<Mover>>{}, mover, context, args,
                                    shared.lists.peers, shared.lists.of_warp[Warp::index()]);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kMovingThreads<TmaMover>, 1)
    shuttle_combine_tma(const __grid_constant__ protocol::KernelContext context,
                        const __grid_constant__ protocol::throughput::CombineArgs args) {
  combine_with<TmaMover>(context, args);
}

extern "C" __global__ void __launch_bounds__(kMovingThreads<VectorMover>, 1)
    shuttle_combine_vector(const __grid_constant__ protocol::KernelContext context,
                           const __grid_constant__ protocol::throughput::CombineArgs args) {
  combine_with<VectorMover>(context, args);
}

Kernel combine_kernel(CopyPath path) {
  return path == CopyPath::kTma
             ? moving_kernel<TmaMover, CombineLists<TmaMover>>(SHUTTLE_ENTRY(shuttle_combine_tma))
             : moving_kernel<VectorMover, CombineLists<VectorMover>>(
                   SHUTTLE_ENTRY(shuttle_combine_vector));
}

}  // namespace shuttle::cuda_backend
