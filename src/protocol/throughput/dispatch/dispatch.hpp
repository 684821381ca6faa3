// Dispatch's first stage, which moves the rows. A token crosses the network once for each of its
// nodes, along its source's rail, and goes from there to its final rows.
#pragma once

#include "protocol/throughput/dispatch/forwarder.hpp"
#include "protocol/throughput/dispatch/receiver.hpp"
#include "protocol/throughput/dispatch/sender.hpp"

namespace shuttle::protocol::throughput {

template <Block B, Mover M, Variant V>
SHUTTLE_HD void run_dispatch(const B& block, M& mover, const HeapContext<V>& context,
                             const DispatchArgs& args, Peers<V>& peers,
                             DispatchScratch<V>& scratch) {
  if (args.guessed_too_low()) return;
  const Call call(context, Operation::kDispatch);
  CallHeader header = args.full_header(context);
  if (!args.receives_in_place(context)) header.x_offset = kNotInHeap;
  // The output has the rows of the combine's input, which may lack the last padding.
  if (args.factors != nullptr) header.rows_needed = args.routes.summary->rows_used;
  if (!open_transfer(block, call, header, args)) return;

  const auto header_at = [&](int local_rank) -> const CallHeader& {
    return call.header_message(context.local_peer(local_rank)).header;
  };
  const auto uses_ring = [&](int target, int relay) {
    return target != relay && header_at(target).x_offset == kNotInHeap;
  };
  const auto reach = [&](int local_rank) -> Tensors {
    const CallHeader& theirs = header_at(local_rank);
    if (theirs.x_offset == kNotInHeap) return {};
    return {context.heaps[local_rank] + theirs.x_offset,
            DispatchArgs::stages_scales(theirs) ? args.staged_scales(context, local_rank)
                                                : context.heaps[local_rank] + theirs.scales_offset};
  };
  const auto valid = [&](int local_rank) {
    return args.fits_in_place(context, local_rank, header_at(local_rank));
  };
  if (!resolve_peers(block, context, call, args, valid, reach, uses_ring, peers)) return;
  // A puller looks at every slot of a send ring, and not only at those of its own tokens.
  for (const int source : strided(block, context.ranks)) {
    int& pieces = peers.here[source].pieces;
    if (pieces > 0) pieces = args.pieces_of(args.routes.tokens_into_node[source]);
  }
  block.sync();
  mover.acquire();

  const auto warp = block.warp();
  const int start = context.rank + 1 + warp_index(block);
  const DispatchRole<decltype(block.warp()), M, V> role(warp, mover, call, args, peers, scratch);
  const int batch = min(batch_for(warp_count(block), context.ranks, args), args.max_batch);
  Sender sender(role, batch, warp_count(block));
  Receiver receiver(role, window_rings(block, context, peers), batch, start);
  if (context.spans_nodes()) {
    Forwarder forwarder(role, start);
    work(warp, call, receiver, forwarder, sender);
    count_traffic(context, forwarder.traffic());
  } else {
    work(warp, call, receiver, sender);
  }

  mover.flush();  // The next stage's `done` says that every row has arrived, not just left.
  count_traffic(context, sender.traffic() + receiver.traffic());
}

}  // namespace shuttle::protocol::throughput
