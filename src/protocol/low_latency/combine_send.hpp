// A combine's send. The handle's returns are dealt to the warps, which push each row to the slot
// of its token and top-k slot on the origin.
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

/// One warp's slots of the outbox. A rank with hot experts can have more rows to return than there
/// are slots. Its warps then wait for their writes to land, which needs no peer to be in a call.
template <Warp W>
class OutboxShare {
 public:
  /// This is warp `place` of the `warps` that have any.
  SHUTTLE_HD OutboxShare(const W& warp, const CombineArgs& args, int place, int warps)
      : warp_(warp), args_(args), first_(place), step_(warps), slot_(place) {}

  /// Frees a slot for the next row. False if the call has failed.
  [[nodiscard]] SHUTTLE_HD bool reserve(const Call& call) {
    spilled_ = false;
    if (slot_ < args_.outbox_slots) return true;
    slot_ = first_;
    if (SHUTTLE_FAULT(send_buffer_reused_too_soon)) return true;
    return warp_.all(!leads(warp_) || await_delivery(call));
  }
  [[nodiscard]] SHUTTLE_HD std::byte* slot(const Call& call) const {
    return outbox(call) + offset();
  }
  SHUTTLE_HD void note(logfmt::Sent sent) { spilled_ |= sent.spilled; }

  /// Sends the row, to `to` in the lander's area.
  SHUTTLE_HD void ship_row(const Call& call, int lander, std::int64_t to) {
    const logfmt::Wire wire(args_.hidden, args_.tiling);
    const bool eager = call.context().eager();
    const int first = !args_.verbatim && !eager && !spilled_ ? wire.spill_bytes() : 0;
    const int last = args_.sent_extent();
    if (eager) seal(warp_, call, slot(call), last);
    ship(warp_, call, 1, [&](int /*only*/) -> Parcel {
      return {lander, last - first, offset() + first, to + first};
    });
    slot_ += step_;
  }

 private:
  [[nodiscard]] SHUTTLE_HD std::int64_t offset() const {
    return std::int64_t{slot_} * args_.area.slot_bytes();
  }

  W warp_;
  const CombineArgs& args_;
  int first_;
  int step_;
  int slot_;
  bool spilled_ = false;
};

template <Block B, Mover M>
SHUTTLE_HD void run_combine_send(const B& block, M& mover, const Context& context,
                                 const CombineArgs& args, CombineSendScratch& scratch) {
  const auto warp = block.warp();
  const Routes& routes = args.routes;
  const bool across = context.spans_nodes();
  const int warps = across ? lesser(warp_count(block), args.outbox_slots) : warp_count(block);
  Deal deal(args.pieces, warp_index(block), warps, across);
  OutboxShare outgoing(warp, args, warp_index(block), warps);
  // Each is read before it is known to be one, which saves a trip to memory.
  const auto peek = [&] {
    return load_whole<Return>(&routes.returns[lesser(deal.row(), routes.most_rows - 1)]);
  };
  await_previous_kernel();
  admit_next_kernel();
  Return next = peek();
  const Summary summary = *routes.summary;
  const Send send(context, Operation::kLowLatencyCombine, args.ticket);
  const Call& call = send.call();
  bool sending = warp.all(send.allowed());
  const bool sound = routes.vouched_by(summary, context);
  if (is_clerk(block)) {
    send.post_briefs(backwards(block), args.terms, sound ? summary.id : 0);
    if (context.eager() && block.all(sending)) ship_covers(backwards(block), call);
  }

  std::uint64_t traffic = 0;
  Progress progress;
  const bool dealt_in = !across || warp_index(block) < warps;
  for (const int rows = sending && sound && dealt_in ? summary.rows : 0; deal.row() < rows;) {
    const Return back = next;
    const int offset = deal.offset();
    const bool ends_row = deal.ends_row();
    int bytes = deal.bytes();
    deal.advance();
    next = peek();

    if (!call.reaches(back.rank())) continue;
    const bool far = !context.is_neighbour(back.rank());
    if (far && offset == 0) sending = outgoing.reserve(call);
    if (far && !sending) break;
    const int place = context.place_of(back.rank());
    const std::int64_t to =
        context.masking()
            ? args.area.in_plot(context.rank, back.token, back.slot(), back.row / routes.capacity())
            : args.area.origin(place) + args.area.slot(back.token, back.slot());
    const std::byte* row = args.x + back.row * args.row_stride;
    std::byte* slot = far ? outgoing.slot(call) : context.area(place, call.epoch()) + to;
    if (args.verbatim) {
      mover.fetch(row + offset, bytes, false);
      mover.scatter(1, [&](int /*only*/) { return slot; }, args.tiling(offset));
    } else {
      const logfmt::Sent sent =
          logfmt::send_stretch(warp, logfmt::Wire(args.hidden, args.tiling), row,
                               offset / kVectorBytes, slot, scratch.logfmt[warp_in_block(block)]);
      outgoing.note(sent);
      bytes = sent.bytes;
    }
    if (far && ends_row) outgoing.ship_row(call, context.lander_for(back.rank()), to);
    if (!far && back.rank() != context.rank) traffic += bytes;
    progress.note_on_cpu(call);
  }
  end_send(block, call, args, sending, traffic, scratch.traffic);
}

}  // namespace shuttle::protocol::low_latency
