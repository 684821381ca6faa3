// Writes a combine's rows to the slots for their tokens and top-k slots on the tokens' origins.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "protocol/low_latency/fp8_sum.hpp"
#include "protocol/low_latency/logfmt.hpp"
#include "protocol/low_latency/send.hpp"

namespace shuttle::protocol::low_latency {

struct CombineSendScratch {
  std::array<logfmt::Scratch, kMaxWarps> logfmt;
  Traffic traffic;
};

/// For one warp. A row for another node passes through a slot of the send buffer: that of its
/// number in the handle, if there is one for each. A rank with hot experts can have more rows. Its
/// warps then take their own slots in turn, and wait for their puts to land before they start over,
/// which needs no peer to be in a call.
template <Block B, Mover M, Variant V>
class RowReturner {
 public:
  /// It touches no memory, so it may run before `pdl_wait`. The first `warps` of the stage
  /// are there to send.
  SHUTTLE_HD RowReturner(const B& block, M& mover, const Context<V>& context,
                         const CombineArgs& args, CombineSendScratch& scratch, int warps)
      : block_(block),
        mover_(mover),
        context_(context),
        args_(args),
        scratch_(scratch),
        warps_(context.spans_nodes() ? min(warps, args.send_buffer_slots) : warps),
        slot_(warp_index(block)) {}

  /// How many of the stage's warps may send, and whether this is one of them.
  [[nodiscard]] SHUTTLE_HD int warps() const { return warps_; }
  [[nodiscard]] SHUTTLE_HD bool sends() const { return warp_index(block_) < warps_; }
  /// The bytes that it has written to other ranks of this node.
  [[nodiscard]] SHUTTLE_HD std::uint64_t traffic() const { return traffic_; }

  /// Before the first `send`: the rows that the handle lists.
  SHUTTLE_HD void expect(int rows) { slots_suffice_ = rows <= args_.send_buffer_slots; }

  /// A piece of the handle's row `number`. Across nodes it must get all pieces of a row, in order.
  /// False if the call has failed.
  [[nodiscard]] SHUTTLE_HD bool send(const Call<V>& call, int number, Return back, Piece piece) {
    if (!call.reaches(back.rank())) return true;
    const bool far = !context_.same_node(back.rank());
    if (far && piece.offset == 0 && !take_slot(call, number)) return false;
    const int local_rank = context_.local_rank_of(back.rank());
    const CombineStaging& staging = args_.staging;
    const std::int64_t to =
        context_.masking() ? staging.in_source_region(context_.rank, back.token, back.slot(),
                                                      back.row / args_.routes.capacity())
                           : staging.origin<V>(local_rank) + staging.slot(back.token, back.slot());
    std::byte* slot = far ? send_buffer(call) + slot_offset()
                          : context_.staging_buffer(local_rank, call.epoch()) + to;
    const int bytes = write(args_.x + back.row * args_.row_stride, piece, slot);
    if (far && piece.ends_row) put_row(call, context_.first_hop(back.rank()), to);
    if (!far && back.rank() != context_.rank) traffic_ += bytes;
    progress_.note_on_cpu(call);
    return true;
  }

  /// Waits until the slots that will be used again have been read. False if the call has failed.
  SHUTTLE_HD bool free_all_slots(const Call<V>& call) {
    const auto warp = block_.warp();
    const bool used = std::exchange(slot_, warp_index(block_)) != warp_index(block_);
    return !used || slots_suffice_ || warp.all(!is_leader(warp) || await_delivery(call));
  }

 private:
  [[nodiscard]] SHUTTLE_HD Quantization format() const { return V::format(args_.encoding.format); }
  [[nodiscard]] SHUTTLE_HD std::int64_t slot_offset() const {
    return std::int64_t{slot_} * args_.staging.slot_bytes();
  }

  SHUTTLE_HD bool take_slot(const Call<V>& call, int number) {
    spilled_ = false;
    if (slots_suffice_) slot_ = number;
    if (slot_ < args_.send_buffer_slots) return true;
    if (SHUTTLE_FAULT(send_buffer_reused_too_soon)) slot_ = warp_index(block_);
    return free_all_slots(call);
  }

  /// Returns the bytes that it wrote.
  SHUTTLE_HD int write(const std::byte* row, Piece piece, std::byte* slot) {
    const PacketLayout packet_layout = args_.packet_layout.in<V>();
    if (format() == Quantization::kLogFmt) {
      const logfmt::Sent sent = logfmt::send_stretch(
          block_.warp(), logfmt::Wire(args_.hidden, packet_layout), row,
          piece.offset / kVectorBytes, slot, scratch_.logfmt[warp_in_block(block_)]);
      spilled_ |= sent.spilled;
      return sent.bytes;
    }
    const auto only = [&](int /*only*/) { return slot; };
    mover_.fetch(row + piece.offset, piece.bytes, format() != Quantization::kNone);
    if (format() != Quantization::kNone) {
      return scatter_encoded<CombineCodec>(mover_, piece, args_.hidden, packet_layout, 1, only, 0);
    }
    mover_.scatter(1, only, packet_layout(piece.offset));
    return piece.bytes;
  }

  /// Puts the row at offset `to` in the first hop's staging buffer.
  SHUTTLE_HD void put_row(const Call<V>& call, int first_hop, std::int64_t to) {
    const bool flagged = context_.flagged_packets();
    const bool shorter = format() == Quantization::kLogFmt && !flagged && !spilled_;
    const int first = shorter ? logfmt::Wire(args_.hidden, args_.packet_layout).spill_bytes() : 0;
    const int last = args_.sent_extent;
    if (flagged) write_flags(block_.warp(), call, send_buffer(call) + slot_offset(), last);
    put_rows(block_.warp(), call, 1, [&](int /*only*/) -> RowPut {
      return {first_hop, last - first, slot_offset() + first, to + first};
    });
    slot_ += warps_;
  }

  B block_;
  M& mover_;
  const Context<V>& context_;
  const CombineArgs& args_;
  CombineSendScratch& scratch_;
  int warps_;
  int slot_;  // Of the send buffer, for the next row.
  bool slots_suffice_ = false;
  bool spilled_ = false;  // Whether that row has a stretch that LogFMT left as it is.
  std::uint64_t traffic_ = 0;
  Progress progress_;
};

}  // namespace shuttle::protocol::low_latency
