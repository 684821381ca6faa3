// The throughput combine. Each token's origin pulls its rows and adds them. Across nodes, its relay
// in each other node does that first, and sends back one sum.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/base/vector_access.hpp"
#include "protocol/throughput/combine/node_reducer.hpp"
#include "protocol/throughput/combine/pusher.hpp"
#include "protocol/throughput/combine/reducer.hpp"

namespace shuttle::protocol::throughput {
namespace detail {

template <Block B, Mover M, Variant V>
SHUTTLE_HD void move_and_add(const B& block, M& mover, const HeapContext<V>& context,
                             const Call<V>& call, const CombineArgs& args, Peers<V>& peers,
                             CombineScratch<V>& scratch) {
  const auto offset_at = [&](int local_rank) {
    return call.header_message(context.local_peer(local_rank)).header.x_offset;
  };
  const auto uses_ring = [&](int target, int relay) {
    if (args.needs_meta()) return true;
    return target == relay ? args.factors != nullptr : offset_at(target) == kNotInHeap;
  };
  const auto reach = [&](int local_rank) -> Tensors {
    if (local_rank == context.local_rank() && args.factors == nullptr)
      return {const_cast<std::byte*>(args.x), nullptr};  // Only read.
    const std::int64_t offset = offset_at(local_rank);
    return {offset == kNotInHeap ? nullptr : context.heaps[local_rank] + offset, nullptr};
  };
  const auto valid = [](int /*local_rank*/) { return true; };
  if (!resolve_peers(block, context, call, args, valid, reach, uses_ring, peers)) return;
  mover.acquire();

  const auto warp = block.warp();
  const int start = context.rank + 1 + warp_index(block);
  const CombineRole<decltype(block.warp()), M, V> role(warp, mover, call, args, peers, scratch);
  Reducer reducer(role);
  Pusher pusher(role, window_rings(block, context, peers), start);
  if (context.spans_nodes()) {
    reducer.open_rdma_rings();
    NodeReducer node_reducer(role, start);
    work(warp, call, reducer, node_reducer, pusher);
    count_traffic(context, node_reducer.traffic());
  } else {
    work(warp, call, reducer, pusher);
  }

  mover.flush();
  count_traffic(context, reducer.traffic());
}

}  // namespace detail

template <Block B, Mover M, Variant V>
SHUTTLE_HD void run_combine(const B& block, M& mover, const HeapContext<V>& context,
                            const CombineArgs& args, Peers<V>& peers, CombineScratch<V>& scratch) {
  const Call call(context, Operation::kCombine);
  CallHeader header = args.full_header(context);
  header.rows_needed = args.routes.summary->rows_used;
  if (args.routes.expert_major && args.routes.summary->dispatched == 0) header[Field::kHandle] = 0;
  if (handshake(block, call, header, args.call_record, /*posts_header=*/block.index() == 0)) {
    detail::move_and_add(block, mover, context, call, args, peers, scratch);
  }
  if (!ends_last(block, context.state())) return;

  // The caller may overwrite the input once the call has ended, so it ends after the peers' reads.
  post_done(block, call);
  if (await_done(block, call) && inputs_held(block, call)) {
    retire(block, call, args);
    return;
  }
  fill(block, args.x_out, args.split.row_bytes, 0, args.routes.tokens, kPoison);
  fill(block, args.weights_out, 4 * std::int64_t{args.topk}, 0, args.routes.tokens, kPoison);
  if (is_leader(block)) hold_stream(context);
}

}  // namespace shuttle::protocol::throughput
