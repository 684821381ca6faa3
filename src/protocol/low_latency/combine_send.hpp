// A low-latency combine's send. The pieces of the rows that the handle lists go to the warps
// round-robin. After a gated send, it takes only the rows which that has left.
#pragma once

#include "protocol/low_latency/row_returner.hpp"

namespace shuttle::protocol::low_latency {

template <Block B, Mover M, Variant V>
SHUTTLE_HD void run_combine_send(const B& block, M& mover, const Context<V>& context,
                                 const CombineArgs& args, CombineSendScratch& scratch) {
  const Routes& routes = args.routes;
  RowReturner returner(block, mover, context, args, scratch, warp_count(block));
  PieceIterator piece(args.split, warp_index(block), returner.warps(), context.spans_nodes());
  // A Return is loaded before its index is known to be in use, which saves a round trip to memory.
  const auto peek = [&] {
    return load_whole<Return>(&args.to_send[min(piece.row(), routes.max_rows - 1)]);
  };
  pdl_wait();
  pdl_launch_dependents();
  Return next = peek();
  const Summary summary = *routes.summary;
  const Send send(context, Operation::kLowLatencyCombine, args.pending_slot);
  const Call<V>& call = send.call();
  bool sending = block.warp().all(send.allowed());
  const bool valid = routes.matches(summary, context);
  if (is_index_block(block)) {
    send.post_headers(backwards(block), args.fields, valid ? summary.id : 0);
    if (context.flagged_packets() && block.all(sending)) put_net_headers(backwards(block), call);
  }

  returner.expect(summary.rows);
  for (const int rows = valid && returner.sends() ? summary.rows : 0;
       sending && piece.row() < rows;) {
    const Return back = next;
    const int number = piece.row();
    const Piece current = *piece;
    piece.advance();
    next = peek();
    if (back.row != Return::kSent) sending = returner.send(call, number, back, current);
  }
  end_send(block, call, args, sending, returner.traffic(), scratch.traffic);
}

}  // namespace shuttle::protocol::low_latency
