// Passes pieces of tokens on to their ranks in this node. It writes each to its final rows on this
// rank and on those that receive in place, and once to the send ring for all the others.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/dispatch/row_writer.hpp"
#include "protocol/throughput/dispatch/send_ring.hpp"

namespace shuttle::protocol::throughput {

/// The same piece of consecutive tokens: in this rank's input or, if there is only one, in a slot
/// of an RDMA ring.
struct Pieces {
  int node;   // Of their source.
  int token;  // The first, on that source.
  int count;
  int piece;
  int index;  // Of the first in the send ring, or -1 if they take no slots there.
  const std::byte* x;
  ScaleSource scales;                         // From the first piece's first.
  Quantization format = Quantization::kNone;  // In which `x` has yet to be encoded.
};

/// Its threads list and write the small data of all pieces together, so that those share each trip
/// to memory. `i` counts the pieces.
template <Warp W, Mover M, Variant V>
class Scatterer : public RowWriter<W, M, V> {
  using Base = RowWriter<W, M, V>;

 protected:
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_to, Base::scratch_,
      Base::there, Base::traffic_, Base::warp_;

  SHUTTLE_HD explicit Scatterer(const DispatchRole<W, M, V>& role) : Base(role) {
    const int first = find_first(warp_, context_.local_ranks(), [&](int i) { return in_place(i); });
    pushed_ = first < 0 ? 0 : context_.local_ranks();
    rows_here_ = in_place(context_.local_rank()) ? 0 : args_.fan_out();
  }

  /// The most pieces that the lists have room for.
  [[nodiscard]] SHUTTLE_HD int capacity() const {
    const auto fit = [](const auto& list, int each) {
      return static_cast<int>(list.size()) / max(each, 1);
    };
    const int listed = min(min(fit(scratch_.topk_entries, args_.record.topk), args_.max_batch),
                           fit(scratch_.positions, context_.local_ranks()));
    const bool encodes = args_.encoding.format != Quantization::kNone;
    return min(listed, encodes ? fit(scratch_.scales, args_.scale_split.piece_bytes) : kMaxBatch);
  }

  [[nodiscard]] SHUTTLE_HD bool has_pullers(int node) const {
    return find_first(warp_, context_.local_ranks(), [&](int i) { return pulls(node, i); }) >= 0;
  }

  /// The first puller that has yet to free one of `count` slots of the send ring, or -1.
  [[nodiscard]] SHUTTLE_HD int awaited_puller(int node, int first, int count) const {
    if (first < 0 || first + count <= args_.ring.slots) return -1;
    const FastDivisor ranks = context_.by_node_size;
    const int late = first_unready(warp_, count * ranks, [&](int job) {
      const int local_rank = job % ranks;
      if (SHUTTLE_FAULT(slot_freed_by_one_puller) && local_rank > 1) return true;
      if (SHUTTLE_FAULT(batch_awaits_only_its_first_credit) && job / ranks > 0) return true;
      return !pulls(node, local_rank) || ring_to(node, local_rank).writable(first + job / ranks);
    });
    return late < 0 ? -1 : context_.local_peer(late % ranks);
  }

  /// Completes what has been scattered, and signals `count` slots of the send ring, unless `first`
  /// is -1. Rows that are written in place need neither: the call's `done` signal covers them.
  SHUTTLE_HD void publish(int node, int first, int count) const {
    const bool early = SHUTTLE_FAULT(slot_published_before_its_row) ||
                       (SHUTTLE_FAULT(slot_published_before_its_fp8_row) &&
                        args_.encoding.format != Quantization::kNone);
    if (!early) mover_.flush();
    const FastDivisor ranks = context_.by_node_size;
    for (const int job : strided(warp_, first < 0 ? 0 : count * ranks)) {
      if (pulls(node, job % ranks)) ring_to(node, job % ranks).publish(first + job / ranks);
    }
  }

  /// Writes the pieces to their ranks in this node. A single one also goes to `hops` further slots,
  /// which `hop_slot(j)` finds. False if one of a token's `entry_at(i, k)` is out of range.
  ///
  /// `position_at(i, local_rank)` is the token's position among those that the local rank receives
  /// from the token's source, or -1.
  template <typename PositionAt, typename EntryAt, typename HopSlot>
  [[nodiscard]] SHUTTLE_HD bool scatter(const Pieces& pieces, PositionAt position_at,
                                        EntryAt entry_at, int hops, HopSlot hop_slot) {
    first_slot_ = pieces.index < 0 ? -1 : pieces.index % args_.ring.slots;
    const std::uint32_t pulled = list_targets(pieces, position_at, entry_at);
    if (rows_here_ > 0 && !list_own_rows(pieces)) return false;

    // The slots that get a piece: those of its hops, and then the send ring's if anyone will look.
    const int slots = hops + (pulled != 0 ? 1 : 0);
    const auto slot = [&](int i, int j) -> std::byte* {
      if (j < hops) return hop_slot(j);
      return (pulled >> i & 1U) != 0 ? ring_slot(pieces, i) : nullptr;
    };
    // The small data goes out while the rows are on their way.
    const ScaleSource scales = send_rows(pieces, slots, slot);
    send_scales(pieces, scales, slots, slot);
    for (const int i : range(pushed_ > 0 && pieces.piece == 0 ? pieces.count : 0))
      send_records(pieces, i);
    for (const int i : range(args_.factors != nullptr ? pieces.count : 0)) {
      if (position(i, context_.local_rank()) >= 0) this->weigh(i, pieces.piece, input(pieces, i));
    }
    return true;
  }

  /// Of the first piece, once it has been scattered.
  [[nodiscard]] SHUTTLE_HD const TopkEntry& topk_entry(int k) const {
    return scratch_.topk_entries[k];
  }

 private:
  [[nodiscard]] SHUTTLE_HD bool pulls(int node, int local_rank) const {
    return there(node, local_rank).pieces > 0;
  }
  [[nodiscard]] SHUTTLE_HD bool in_place(int local_rank) const {
    return peers_.tensors[local_rank].x != nullptr;
  }
  [[nodiscard]] SHUTTLE_HD int position(int i, int local_rank) const {
    return scratch_.positions[i * context_.local_ranks() + local_rank];
  }
  /// The token's number among those that a local rank receives, or -1.
  [[nodiscard]] SHUTTLE_HD int number(const Pieces& pieces, int i, int local_rank) const {
    const int at = position(i, local_rank);
    return at < 0 ? -1 : there(pieces.node, local_rank).first + at;
  }
  /// Its row on a local rank that receives in place, or -1.
  [[nodiscard]] SHUTTLE_HD int pushed_row(const Pieces& pieces, int i, int local_rank) const {
    return in_place(local_rank) ? number(pieces, i, local_rank) : -1;
  }
  [[nodiscard]] SHUTTLE_HD const std::byte* input(const Pieces& pieces, int i) const {
    return pieces.x + args_.split.row_bytes * (i * args_.input_ratio);
  }
  [[nodiscard]] SHUTTLE_HD std::byte* ring_slot(const Pieces& pieces, int i) const {
    return send_slot(context_, args_.ring, pieces.node, context_.local_rank(),
                     wrap(first_slot_ + i, args_.ring.slots));
  }

  /// Lists the tokens' positions and top-k entries, and writes them to the send ring's slots too.
  /// Returns a bit for each piece that some rank will pull.
  template <typename PositionAt, typename EntryAt>
  SHUTTLE_HD std::uint32_t list_targets(const Pieces& pieces, PositionAt position_at,
                                        EntryAt entry_at) {
    const bool in_ring = first_slot_ >= 0;
    const FastDivisor ranks = context_.by_node_size;
    const FastDivisor topk = args_.record.topk;
    std::uint32_t pulled = 0;
    warp_.sync();  // Nobody still reads the last lists.
    for (const int job : strided(warp_, pieces.count * ranks)) {
      const int i = job / ranks;
      const int local_rank = job % ranks;
      const int at = scratch_.positions[job] = position_at(i, local_rank);
      if (at >= 0 && in_place(local_rank) && local_rank != context_.local_rank()) {
        traffic_ += args_.split.bytes(pieces.piece) + args_.scale_split.bytes(pieces.piece) +
                    (pieces.piece == 0 ? args_.record.bytes() : 0);
      }
      if (!in_ring) continue;
      if (at >= 0 && pulls(pieces.node, local_rank)) pulled |= 1U << i;
      const TokenMeta meta = args_.meta(ring_slot(pieces, i));
      meta.position(local_rank) = at;
      if (local_rank == 0) meta.token() = pieces.token + i;
    }
    for (const int job : strided(warp_, pieces.count * topk)) {
      const int i = job / topk;
      const TopkEntry entry = scratch_.topk_entries[job] = entry_at(i, job % topk);
      if (in_ring) args_.meta(ring_slot(pieces, i)).topk_entry(job % topk) = entry;
    }
    warp_.sync();
    return warp_.reduce_or(pulled);
  }

  SHUTTLE_HD bool list_own_rows(const Pieces& pieces) {
    return this->list_rows(
        pieces.count, pieces.piece, [&](int i) { return number(pieces, i, context_.local_rank()); },
        [&](int i) { return pieces.token + i; },
        [&](int i, int k) { return scratch_.topk_entries[i * args_.record.topk + k]; });
  }

  /// Returns the scales that go with them.
  template <typename SlotAt>
  SHUTTLE_HD ScaleSource send_rows(const Pieces& pieces, int slots, SlotAt slot) {
    const int piece = pieces.piece;
    const int bytes = args_.split.bytes(piece);
    const int copies = pushed_ + slots + (args_.factors == nullptr ? rows_here_ : 0);
    const auto to = [&](int i, int j) -> std::byte* {
      if (j >= pushed_ + slots) return this->output(i, j - pushed_ - slots, piece);
      if (j >= pushed_) return slot(i, j - pushed_);
      const int local_rank = context_.staggered_local_rank(j);
      const int row = pushed_row(pieces, i, local_rank);
      return row < 0 ? nullptr : peers_.tensors[local_rank].x + args_.split.offset(row, piece);
    };
    if (pieces.format == Quantization::kNone) {
      mover_.fan_out(pieces.count, bytes, [&](int i) { return input(pieces, i); }, copies, to);
      return pieces.scales;
    }
    ScaleSource made = ScaleSource::packed(scratch_.scales.data(), args_.scale_split);
    made.row_stride = args_.scale_split.piece_bytes;
    const float global_scale = args_.encoding.load_global_scale();
    for (const int i : range(pieces.count)) {
      std::byte* const scales = scratch_.scales.data() + i * made.row_stride;
      // One-byte scales may not fill their last word.
      if (is_leader(warp_)) store_whole(scales + args_.scale_split.bytes(piece) - 4, 0U);
      warp_.sync();
      with_codec(pieces.format, [&](auto codec) {
        mover_.fan_out_encoded(
            codec, global_scale, input(pieces, i), bytes * args_.input_ratio / 2, copies,
            [&](int j) { return to(i, j); }, scales);
      });
    }
    return made;
  }

  template <typename SlotAt>
  SHUTTLE_HD void send_scales(const Pieces& pieces, const ScaleSource& source, int slots,
                              SlotAt slot) {
    this->copy_scales(
        pieces.count, pieces.piece, rows_here_, source, [&](int i) { return source.at(i, 0); },
        [&](int i, int offset, const auto& value) {
          for (const int local_rank : range(pushed_)) {
            const int row = pushed_row(pieces, i, local_rank);
            if (row < 0) continue;
            value.store(peers_.tensors[local_rank].scales +
                        args_.scale_split.offset(row, pieces.piece) + offset);
          }
          for (const int j : range(slots)) {
            if (std::byte* to = slot(i, j)) value.store(to + args_.scales_in_slot() + offset);
          }
        });
  }

  SHUTTLE_HD void send_records(const Pieces& pieces, int i) {
    const int topk = args_.record.topk;
    for (const int word : strided(warp_, args_.record.words())) {
      // A word has one value for the rank that owns its slot's expert, and another for the rest.
      int owner = -1;
      std::uint32_t for_owner = 0;
      auto for_others = static_cast<std::uint32_t>(pieces.token + i);
      if (word < args_.record.token_word()) {
        const TopkEntry& entry = scratch_.topk_entries[i * topk + wrap(word, topk)];
        // Unsigned, since a TokenMeta from the network may hold any owner.
        owner = static_cast<int>(static_cast<unsigned>(entry.owner) - context_.local_peer(0));
        for_owner = word < topk ? static_cast<std::uint32_t>(entry.target) : entry.weight;
        for_others = word < topk ? static_cast<std::uint32_t>(kNoExpert) : 0;
      }
      for (const int local_rank : range(pushed_)) {
        const int row = pushed_row(pieces, i, local_rank);
        if (row < 0) continue;
        auto* record = reinterpret_cast<std::uint32_t*>(context_.window(local_rank) +
                                                        args_.record_offset(row));
        record[word] = local_rank == owner ? for_owner : for_others;
      }
    }
  }

  int pushed_;     // The local ranks to go through for rows in place: all, or none.
  int rows_here_;  // That a token may have on this rank, unless that receives in place.
  int first_slot_ = -1;
};

}  // namespace shuttle::protocol::throughput
