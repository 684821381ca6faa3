// What each low-latency kernel does. Its entry points, with masks and without, call this.
#pragma once

#include "backend/cuda/kernels/low_latency/launch.cuh"
#include "protocol/low_latency/combine_receive.hpp"
#include "protocol/low_latency/combine_send.hpp"
#include "protocol/low_latency/dispatch_receive.hpp"
#include "protocol/low_latency/dispatch_send.hpp"

namespace shuttle::cuda_backend::low_latency {

__device__ __forceinline__ void dispatch_send(const protocol::LowLatencyContext& context,
                                              const stages::DispatchArgs& args) {
  __shared__ stages::DispatchSendScratch scratch;
  prefetch_state(context);
  Mover<stages::kMaxPieceBytes> mover;
  stages::run_dispatch_send(Block<kThreads>{}, mover, context, args, scratch);
}

__device__ __forceinline__ void dispatch_receive(const protocol::LowLatencyContext& context,
                                                 const stages::DispatchArgs& args) {
  __shared__ stages::DispatchReceiveScratch scratch;
  prefetch_peer_signals(context, args.routes.placement.experts + 2 * context.ranks);
  prefetch_state(context);
  Mover<stages::kCopyPieceBytes> mover;
  stages::run_dispatch_receive(Block<kThreads>{}, mover, context, args, scratch);
}

__device__ __forceinline__ void combine_send(const protocol::LowLatencyContext& context,
                                             const stages::CombineArgs& args) {
  __shared__ stages::CombineSendScratch scratch;
  const stages::Routes& routes = args.routes;
  prefetch(routes.summary, sizeof(stages::Summary));
  // A rank gets about as many rows as it sends.
  prefetch(routes.returns, protocol::min(2 * routes.tokens * routes.topk + 64, routes.max_rows) *
                               sizeof(stages::Return));
  prefetch_state(context);
  Mover<stages::kCopyPieceBytes> mover;
  stages::run_combine_send(Block<kThreads>{}, mover, context, args, scratch);
}

__device__ __forceinline__ void combine_receive(const protocol::LowLatencyContext& context,
                                                const stages::CombineArgs& args) {
  __shared__ stages::CombineReceiveScratch scratch;
  const std::size_t entries = static_cast<std::size_t>(args.routes.tokens) * args.routes.topk;
  prefetch(args.weights, entries * sizeof(float));
  // The ids follow the summary.
  prefetch(args.routes.summary, sizeof(stages::Summary) + entries * sizeof(std::int16_t));
  if (args.ids.data != nullptr) prefetch(args.ids.data, entries * (args.ids.wide ? 8 : 4));
  prefetch_peer_signals(context, 0);
  prefetch_state(context);
  Mover<stages::kMaxPieceBytes> mover;
  stages::run_combine_receive(Block<kThreads>{}, mover, context, args, scratch);
}

}  // namespace shuttle::cuda_backend::low_latency
