// A low-latency combine's send. The rows that the handle lists go to the warps round-robin. A warp
// writes each row to the slot for its token and top-k slot on the token's origin.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/low_latency/logfmt.hpp"
#include "protocol/low_latency/send.hpp"

namespace shuttle::protocol::low_latency {

struct CombineSendScratch {
  std::array<logfmt::Scratch, kMaxWarps> logfmt;
  Traffic traffic;
};

/// One warp's slots of the send buffer. A rank with hot experts can have more rows to return than
/// there are slots. Its warps then wait for their puts to land, which needs no peer to be in a
/// call.
template <Warp W>
class SendBufferSlots {
 public:
  /// This is warp `index` of the `warps` that have slots.
  SHUTTLE_HD SendBufferSlots(const W& warp, const CombineArgs& args, int index, int warps)
      : warp_(warp), args_(args), first_(index), step_(warps), slot_(index) {}

  /// Frees a slot for the next row. False if the call has failed.
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD bool reserve(const Call<V>& call) {
    spilled_ = false;
    if (slot_ < args_.send_buffer_slots) return true;
    slot_ = first_;
    if (SHUTTLE_FAULT(send_buffer_reused_too_soon)) return true;
    return warp_.all(!is_leader(warp_) || await_delivery(call));
  }
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD std::byte* slot(const Call<V>& call) const {
    return send_buffer(call) + offset();
  }
  SHUTTLE_HD void note(logfmt::Sent sent) { spilled_ |= sent.spilled; }

  /// Puts the row at offset `to` in the first hop's staging buffer.
  template <Variant V>
  SHUTTLE_HD void put_row(const Call<V>& call, int first_hop, std::int64_t to) {
    const logfmt::Wire wire(args_.hidden, args_.packet_layout);
    const bool flagged = call.context().flagged_packets();
    const int first = !args_.verbatim && !flagged && !spilled_ ? wire.spill_bytes() : 0;
    const int last = args_.sent_extent();
    if (flagged) write_flags(warp_, call, slot(call), last);
    put_rows(warp_, call, 1, [&](int /*only*/) -> RowPut {
      return {first_hop, last - first, offset() + first, to + first};
    });
    slot_ += step_;
  }

 private:
  [[nodiscard]] SHUTTLE_HD std::int64_t offset() const {
    return std::int64_t{slot_} * args_.staging.slot_bytes();
  }

  W warp_;
  const CombineArgs& args_;
  int first_;
  int step_;
  int slot_;
  bool spilled_ = false;
};

template <Block B, Mover M, Variant V>
SHUTTLE_HD void run_combine_send(const B& block, M& mover, const Context<V>& context,
                                 const CombineArgs& args, CombineSendScratch& scratch) {
  const auto warp = block.warp();
  const Routes& routes = args.routes;
  const bool across = context.spans_nodes();
  const int warps = across ? min(warp_count(block), args.send_buffer_slots) : warp_count(block);
  PieceIterator piece(args.split, warp_index(block), warps, across);
  SendBufferSlots outgoing(warp, args, warp_index(block), warps);
  // A Return is loaded before its index is known to be in use, which saves a round trip to memory.
  const auto peek = [&] {
    return load_whole<Return>(&routes.returns[min(piece.row(), routes.max_rows - 1)]);
  };
  pdl_wait();
  pdl_launch_dependents();
  Return next = peek();
  const Summary summary = *routes.summary;
  const Send send(context, Operation::kLowLatencyCombine, args.pending_slot);
  const Call<V>& call = send.call();
  bool sending = warp.all(send.allowed());
  const bool valid = routes.matches(summary, context);
  if (is_index_block(block)) {
    send.post_headers(backwards(block), args.fields, valid ? summary.id : 0);
    if (context.flagged_packets() && block.all(sending)) put_net_headers(backwards(block), call);
  }

  std::uint64_t traffic = 0;
  Progress progress;
  const bool has_slots = !across || warp_index(block) < warps;
  for (const int rows = sending && valid && has_slots ? summary.rows : 0; piece.row() < rows;) {
    const Return back = next;
    const int offset = piece.offset();
    const bool ends_row = piece.ends_row();
    int bytes = piece.bytes();
    piece.advance();
    next = peek();

    if (!call.reaches(back.rank())) continue;
    const bool far = !context.same_node(back.rank());
    if (far && offset == 0) sending = outgoing.reserve(call);
    if (far && !sending) break;
    const int local_rank = context.local_rank_of(back.rank());
    const std::int64_t to =
        context.masking()
            ? args.staging.in_source_region(context.rank, back.token, back.slot(),
                                            back.row / routes.capacity())
            : args.staging.origin<V>(local_rank) + args.staging.slot(back.token, back.slot());
    const std::byte* row = args.x + back.row * args.row_stride;
    const PacketLayout packet_layout = args.packet_layout.in<V>();
    std::byte* slot =
        far ? outgoing.slot(call) : context.staging_buffer(local_rank, call.epoch()) + to;
    if (args.verbatim) {
      mover.fetch(row + offset, bytes, false);
      mover.scatter(1, [&](int /*only*/) { return slot; }, packet_layout(offset));
    } else {
      const logfmt::Sent sent =
          logfmt::send_stretch(warp, logfmt::Wire(args.hidden, packet_layout), row,
                               offset / kVectorBytes, slot, scratch.logfmt[warp_in_block(block)]);
      outgoing.note(sent);
      bytes = sent.bytes;
    }
    if (far && ends_row) outgoing.put_row(call, context.first_hop(back.rank()), to);
    if (!far && back.rank() != context.rank) traffic += bytes;
    progress.note_on_cpu(call);
  }
  end_send(block, call, args, sending, traffic, scratch.traffic);
}

}  // namespace shuttle::protocol::low_latency
