// The throughput combine. Each token's origin pulls its rows and adds them. Across nodes, its relay
// in each other node does that first, and sends back one sum. Without partial sums the roles in
// `terms/` take the place of these.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "protocol/base/vector_access.hpp"
#include "protocol/throughput/combine/node_reducer.hpp"
#include "protocol/throughput/combine/pusher.hpp"
#include "protocol/throughput/combine/reducer.hpp"
#include "protocol/throughput/combine/terms/pusher.hpp"
#include "protocol/throughput/combine/terms/reducer.hpp"
#include "protocol/throughput/combine/terms/relay.hpp"

namespace shuttle::protocol::throughput {
namespace detail {

/// Requests the first lap of every RDMA ring, together with the other warps.
template <Warp W, Variant V, typename AnyReducer>
SHUTTLE_HD void open_rdma_rings(const W& warp, const Context<V>& context,
                                const AnyReducer& reducer) {
  const int rdma_rings = context.nodes() - 1;
  while (true) {
    const int item = claim(warp, context.state().network.next_gather_list, 1);
    if (item / rdma_rings >= context.network().layout.chunks()) return;
    reducer.request_chunk(context.staggered_node(item % rdma_rings), item / rdma_rings);
  }
}

template <typename Scratch, Variant V>
inline constexpr bool kHasTerms = std::is_same_v<Scratch, TermScratch<V>>;

template <Block B, Mover M, Variant V, typename Scratch>
SHUTTLE_HD void move_and_add(const B& block, M& mover, const HeapContext<V>& context,
                             const Call<V>& call, const CombineArgs& args, Peers<V>& peers,
                             Scratch& scratch) {
  constexpr bool kTerms = kHasTerms<Scratch, V>;
  const auto offset_at = [&](int local_rank) {
    return call.header_message(context.local_peer(local_rank)).header.x_offset;
  };
  const auto uses_ring = [&](int target, int relay) {
    return kTerms || (target != relay && (args.needs_meta() || offset_at(target) == kNotInHeap));
  };
  const auto reach = [&](int local_rank) -> Tensors {
    if (local_rank == context.local_rank() && !args.rank_weighs)
      return {const_cast<std::byte*>(args.x), nullptr};  // Only read.
    const std::int64_t offset = offset_at(local_rank);
    return {offset == kNotInHeap ? nullptr : context.heaps[local_rank] + offset, nullptr};
  };
  const auto valid = [](int /*local_rank*/) { return true; };
  if (!resolve_peers(block, context, call, args, valid, reach, uses_ring, peers)) return;
  mover.acquire();

  const auto warp = block.warp();
  const int start = context.rank + 1 + warp_index(block);
  using W = decltype(block.warp());
  const Role<W, M, V, CombineArgs, Scratch> role(warp, mover, call, args, peers, scratch);
  std::conditional_t<kTerms, TermReducer<W, M, V>, Reducer<W, M, V>> reducer(role);
  std::conditional_t<kTerms, TermPusher<W, M, V>, Pusher<W, M, V>> pusher(
      role, window_rings(block, context, peers), batch_for(warp_count(block), context.ranks, args),
      start);
  if (context.spans_nodes()) {
    open_rdma_rings(warp, context, reducer);
    std::conditional_t<kTerms, TermRelay<W, M, V>, NodeReducer<W, M, V>> relay(role, start);
    work(warp, call, reducer, relay, pusher);
    count_traffic(context, relay.traffic());
  } else {
    work(warp, call, reducer, pusher);
  }

  mover.flush();
  count_traffic(context, reducer.traffic());
}

}  // namespace detail

/// The type of `scratch` chooses the roles: CombineScratch, or TermScratch.
template <Block B, Mover M, Variant V, typename Scratch>
SHUTTLE_HD void run_combine(const B& block, M& mover, const HeapContext<V>& context,
                            const CombineArgs& args, Peers<V>& peers, Scratch& scratch) {
  const Call call(context, Operation::kCombine);
  CallHeader header = args.full_header(context);
  header.rows_needed = args.routes.summary->rows_used;
  if (args.routes.expert_major && args.routes.summary->dispatched == 0) header[Field::kHandle] = 0;
  if (open_transfer(block, call, header, args)) {
    detail::move_and_add(block, mover, context, call, args, peers, scratch);
  }
  if (args.part == Part::kHandshake || !ends_last(block, context.state())) return;

  // The caller may overwrite the input once the call has ended, so it ends after the peers' reads.
  post_done(block, call);
  if (await_done(block, call) && inputs_held(block, call)) {
    if (detail::kHasTerms<Scratch, V> && !SHUTTLE_FAULT(last_calls_terms_counted)) {
      for (const int source : strided(block, context.ranks))
        context.state().terms_before[source].write(0);
    }
    retire(block, call, args);
    return;
  }
  fill(block, args.x_out, args.split.row_bytes, 0, args.routes.tokens, kPoison);
  fill(block, args.weights_out, 4 * std::int64_t{args.topk}, 0, args.routes.tokens, kPoison);
  if (is_leader(block)) hold_stream(context);
}

}  // namespace shuttle::protocol::throughput
