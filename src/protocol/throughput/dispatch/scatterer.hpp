// Passes one piece of a token on to its ranks in this node. It writes the piece to its final rows
// on this rank and on those that receive in place, and once to the send ring for all the others.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/dispatch/row_writer.hpp"
#include "protocol/throughput/dispatch/send_ring.hpp"

namespace shuttle::protocol::throughput {

/// A piece to scatter: in this rank's input, or in a slot of an RDMA ring.
struct PieceRef {
  int node;   // Of its source.
  int token;  // On its source.
  int piece;
  int index;  // In the send ring, or -1 if it takes no slot there.
  const std::byte* x;
  ScaleSource scales;                               // From the piece's first.
  Quantization quantization = Quantization::kNone;  // That `x` has yet to undergo.
};

/// `position_at(local_rank)` is a token's position among those that the local peer receives from
/// the token's source, or -1.
template <Warp W, Mover M, Variant V>
class Scatterer : public RowWriter<W, M, V> {
  using Base = RowWriter<W, M, V>;

 protected:
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_to, Base::scratch_,
      Base::there, Base::traffic_, Base::warp_;

  SHUTTLE_HD explicit Scatterer(const DispatchRole<W, M, V>& role) : Base(role) {}

  [[nodiscard]] SHUTTLE_HD bool has_pullers(int node) const {
    return find_first(warp_, context_.local_ranks(), [&](int i) { return pulls(node, i); }) >= 0;
  }

  /// The first puller that has yet to free one of `count` slots of the send ring, or -1.
  [[nodiscard]] SHUTTLE_HD int awaited_puller(int node, int first, int count) const {
    if (first < 0 || first + count <= args_.ring.slots) return -1;
    const int late = first_unready(warp_, count * context_.local_ranks(), [&](int job) {
      const int local_rank = job / count;
      if (SHUTTLE_FAULT(slot_freed_by_one_puller) && local_rank > 1) return true;
      if (SHUTTLE_FAULT(batch_awaits_only_its_first_credit) && job % count > 0) return true;
      return !pulls(node, local_rank) || ring_to(node, local_rank).writable(first + job % count);
    });
    return late < 0 ? -1 : context_.local_peer(late / count);
  }

  /// Completes what has been scattered, and signals `count` slots of the send ring, unless `first`
  /// is -1. Rows that are written in place need neither: the call's `done` signal covers them.
  SHUTTLE_HD void publish(int node, int first, int count) const {
    const bool early = SHUTTLE_FAULT(slot_published_before_its_row) ||
                       (SHUTTLE_FAULT(slot_published_before_its_fp8_row) &&
                        args_.quantization != Quantization::kNone);
    if (!early) mover_.flush();
    for (const int job : strided(warp_, first < 0 ? 0 : count * context_.local_ranks())) {
      if (pulls(node, job / count)) ring_to(node, job / count).publish(first + job % count);
    }
  }

  template <typename PositionAt>
  SHUTTLE_HD void write_meta(std::byte* slot, int token, PositionAt position_at) const {
    const TokenMeta meta = args_.meta(slot);
    if (is_leader(warp_)) meta.token() = token;
    for (const int k : strided(warp_, args_.record.topk))
      meta.topk_entry(k) = scratch_.topk_entries[k];
    for (const int local_rank : strided(warp_, context_.local_ranks()))
      meta.position(local_rank) = position_at(local_rank);
  }

  /// Writes the piece to its ranks in this node, and to `hops` further slots that `hop_slot(i)`
  /// finds. The token's `entry_at(k)` are left in the scratch. False if one is out of range.
  template <typename PositionAt, typename EntryAt, typename HopSlot>
  [[nodiscard]] SHUTTLE_HD bool scatter(const PieceRef& piece_ref, PositionAt position_at,
                                        EntryAt entry_at, int hops, HopSlot hop_slot) {
    const int piece = piece_ref.piece;
    const int bytes = args_.split.bytes(piece);
    const int own_token = own_token_of(piece_ref.node, position_at);
    const bool row_is_pulled = list_destinations(piece_ref, position_at);
    const bool in_ring = piece_ref.index >= 0;
    std::byte* const ring_slot = in_ring ? send_slot(context_, args_.ring, piece_ref.node,
                                                     context_.local_rank(), piece_ref.index)
                                         : nullptr;
    const auto slot = [&](int i) { return i < hops ? hop_slot(i) : ring_slot; };
    const int slots = hops + (in_ring && row_is_pulled ? 1 : 0);
    const int copied_here = own_token >= 0 && args_.factors == nullptr ? args_.fan_out() : 0;
    const int rows = destinations_ + slots + copied_here;
    const auto row_at = [&](int i) {
      if (i < destinations_) return destination(i).x;
      if (i < destinations_ + slots) return slot(i - destinations_);
      return this->output(0, i - destinations_ - slots, piece);
    };

    // The small data goes out while the row is on its way in.
    const bool quantises = piece_ref.quantization != Quantization::kNone;
    if (rows > 0 && !quantises) mover_.fetch(piece_ref.x, bytes);
    for (const int k : strided(warp_, args_.record.topk)) scratch_.topk_entries[k] = entry_at(k);
    warp_.sync();
    const bool valid = own_token < 0 || list_own_rows(own_token, piece_ref);
    if (piece == 0) send_records(piece_ref.token);
    if (in_ring) write_meta(ring_slot, piece_ref.token, position_at);

    // A fetch must be followed by its scatter, even if that may write nowhere.
    const int written = valid ? rows : 0;
    const ScaleSource scales = quantises ? quantise(piece_ref, written, row_at) : piece_ref.scales;
    send_scales(scales, piece, slots, slot);
    this->copy_scales(own_token >= 0 && valid ? 1 : 0, piece, [&](int /*only*/) { return scales; });
    if (rows > 0 && !quantises) mover_.scatter(written, row_at);
    if (own_token >= 0 && valid && args_.factors != nullptr) this->weigh(0, piece, piece_ref.x);
    return valid;
  }

 private:
  using Destination = DispatchScratch<V>::Destination;

  [[nodiscard]] SHUTTLE_HD bool pulls(int node, int local_rank) const {
    return there(node, local_rank).pieces > 0;
  }
  [[nodiscard]] SHUTTLE_HD const Destination& destination(int i) const {
    return scratch_.destinations[i];
  }

  [[nodiscard]] SHUTTLE_HD bool in_place(int local_rank) const {
    return peers_.tensors[local_rank].x != nullptr;
  }

  /// The token's number among those that this rank receives, if this warp is to write its results.
  template <typename PositionAt>
  [[nodiscard]] SHUTTLE_HD int own_token_of(int node, PositionAt position_at) const {
    const int here = context_.local_rank();
    const int position = in_place(here) ? -1 : position_at(here);
    return position < 0 ? -1 : there(node, here).first + position;
  }

  SHUTTLE_HD bool list_own_rows(int own_token, const PieceRef& piece_ref) {
    return this->list_rows(
        1, piece_ref.piece, [&](int /*only*/) { return own_token; },
        [&](int /*only*/) { return piece_ref.token; },
        [&](int /*only*/, int k) { return scratch_.topk_entries[k]; });
  }

  /// Writes the piece as E4M3 to `rows` addresses, and returns its scales.
  template <typename RowAt>
  SHUTTLE_HD ScaleSource quantise(const PieceRef& piece_ref, int rows, RowAt row_at) {
    std::byte* const scales = scratch_.scales.data();
    // Exponents may not fill their last word.
    if (is_leader(warp_))
      store_whole(scales + args_.scale_split.bytes(piece_ref.piece) - 4, std::uint32_t{0});
    warp_.sync();
    mover_.scatter_fp8(piece_ref.quantization, piece_ref.x, args_.split.bytes(piece_ref.piece),
                       rows, row_at, scales);
    return ScaleSource::packed(scales, args_.scale_split);
  }

  /// Lists the ranks that receive the piece in place. Returns whether any will pull it.
  template <typename PositionAt>
  SHUTTLE_HD bool list_destinations(const PieceRef& piece_ref, PositionAt position_at) {
    const int node = piece_ref.node;
    const int piece = piece_ref.piece;
    int position = -1;
    bool pulled = false;
    destinations_ = compact(
        warp_, context_.local_ranks(),
        [&](int step) {
          const int local_rank = context_.staggered_local_rank(step);
          position = position_at(local_rank);
          pulled |= position >= 0 && pulls(node, local_rank);
          return position >= 0 && in_place(local_rank);
        },
        [&](int i, int step) {
          const int local_rank = context_.staggered_local_rank(step);
          const int row = there(node, local_rank).first + position;
          scratch_.destinations[i] = {peers_.tensors[local_rank].x + args_.split.offset(row, piece),
                                      local_rank, row};
          if (local_rank == context_.local_rank()) return;
          traffic_ += args_.split.bytes(piece) + args_.scale_split.bytes(piece) +
                      (piece == 0 ? args_.record.bytes() : 0);
        });
    return !warp_.all(!pulled);
  }

  SHUTTLE_HD void send_records(int token) {
    const int topk = args_.record.topk;
    for (const int word : strided(warp_, destinations_ == 0 ? 0 : args_.record.words())) {
      // A word has one value for the rank that owns its slot's expert, and another for the rest.
      int owner = -1;
      std::uint32_t for_owner = 0;
      auto for_others = static_cast<std::uint32_t>(token);
      if (word < args_.record.token_word()) {
        const TopkEntry& topk_entry = scratch_.topk_entries[word < topk ? word : word - topk];
        // Unsigned, since a TokenMeta from the network may hold any owner.
        owner = static_cast<int>(static_cast<unsigned>(topk_entry.owner) - context_.local_peer(0));
        for_owner = word < topk ? static_cast<std::uint32_t>(topk_entry.target) : topk_entry.weight;
        for_others = word < topk ? static_cast<std::uint32_t>(kNoExpert) : 0;
      }
      for (int i = 0; i < destinations_; ++i) {
        const Destination& to = destination(i);
        auto* record = reinterpret_cast<std::uint32_t*>(context_.window(to.local_rank) +
                                                        args_.record_offset(to.row));
        record[word] = to.local_rank == owner ? for_owner : for_others;
      }
    }
  }

  template <typename SlotAt>
  SHUTTLE_HD void send_scales(const ScaleSource& source, int piece, int slots, SlotAt slot) {
    const int bytes = args_.scale_split.bytes(piece);
    if (bytes == 0) return;
    with_unit(source.unit, [&]<typename U>(U /*unit*/) {
      pipeline(
          warp_, bytes / U::kSize,
          [&](int unit) { return U::load(source.data + unit * source.unit_stride); },
          [&](int unit, const U& value) {
            for (int i = 0; i < destinations_; ++i) {
              const Destination& to = destination(i);
              value.store(peers_.tensors[to.local_rank].scales +
                          args_.scale_split.offset(to.row, piece) + unit * U::kSize);
            }
            for (int i = 0; i < slots; ++i)
              value.store(slot(i) + args_.scales_in_slot() + unit * U::kSize);
          });
    });
  }

  int destinations_ = 0;
};

}  // namespace shuttle::protocol::throughput
