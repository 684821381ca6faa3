// Passes one piece of a token on to its ranks in this node. It writes the piece to its final row on
// the ranks that receive in place, and once to the send ring for all the others.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/base/vector_access.hpp"
#include "protocol/throughput/dispatch/arguments.hpp"
#include "protocol/throughput/dispatch/send_ring.hpp"
#include "protocol/throughput/worker.hpp"

namespace shuttle::protocol::throughput {

/// One warp's lists.
template <Variant V>
struct DispatchScratch {
  /// The current piece's row on a local peer that receives in place.
  struct Destination {
    std::byte* x;
    std::int32_t local_rank;
    std::int32_t row;
  };
  /// A piece of the Receiver's batch that is for this rank.
  struct Pulled {
    const std::byte* x;
    std::int32_t index;  // In the send ring.
    std::int32_t token;  // Among those that this rank receives.
  };

  PerLocalRank<Destination> destinations;
  std::array<TopkEntry, kMaxTopK> topk_entries;
  WarpClaims<V> claims;
  std::array<Pulled, kMaxBatch> pulled;
  std::array<std::int32_t, kMaxBatchRows> rows;  // [pulled][DispatchArgs::fan_out]; negative: none.
};

template <Warp W, Mover M, Variant V>
using DispatchRole = Role<W, M, V, DispatchArgs, DispatchScratch<V>>;

/// A piece to scatter: in this rank's input, or in a slot of an RDMA ring.
struct PieceRef {
  int node;   // Of its source.
  int token;  // On its source.
  int piece;
  int index;  // In the send ring, or -1 if it takes no slot there.
  const std::byte* x;
  ScaleSource scales;  // From the piece's first.
};

/// `position_at(local_rank)` is a token's position among those that the local peer receives from
/// the token's source, or -1. The token's `topk_entries` must be in the scratch.
template <Warp W, Mover M, Variant V>
class Scatterer : protected DispatchRole<W, M, V> {
  using Base = DispatchRole<W, M, V>;

 public:
  [[nodiscard]] SHUTTLE_HD std::uint64_t traffic() const { return traffic_; }

 protected:
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_to, Base::scratch_,
      Base::there, Base::warp_;

  SHUTTLE_HD explicit Scatterer(const Base& role) : Base(role) {}

  [[nodiscard]] SHUTTLE_HD bool has_pullers(int node) const {
    return find_first(warp_, context_.local_ranks(), [&](int i) { return pulls(node, i); }) >= 0;
  }

  /// The first puller that has yet to free slot `index` of the send ring, or -1.
  [[nodiscard]] SHUTTLE_HD int awaited_puller(int node, int index) const {
    if (index < args_.ring.slots) return -1;
    const int late = first_unready(warp_, context_.local_ranks(), [&](int local_rank) {
      if (SHUTTLE_FAULT(slot_freed_by_one_puller) && local_rank != context_.local_rank())
        return true;
      return !pulls(node, local_rank) || ring_to(node, local_rank).writable(index);
    });
    return late < 0 ? -1 : context_.local_peer(late);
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
  /// finds. Those are complete when it returns, and `meanwhile()` may add to them.
  template <typename PositionAt, typename HopSlot, typename Meanwhile>
  SHUTTLE_HD void scatter(const PieceRef& piece_ref, PositionAt position_at, int hops,
                          HopSlot hop_slot, Meanwhile meanwhile) {
    const bool row_is_pulled = list_destinations(piece_ref, position_at);
    const bool in_ring = piece_ref.index >= 0;
    std::byte* const ring_slot = in_ring ? send_slot(context_, args_.ring, piece_ref.node,
                                                     context_.local_rank(), piece_ref.index)
                                         : nullptr;
    const auto slot = [&](int i) { return i < hops ? hop_slot(i) : ring_slot; };
    const int slots = hops + (in_ring ? 1 : 0);
    const int rows = destinations_ + hops + (row_is_pulled ? 1 : 0);
    if (in_ring || context_.spans_nodes()) mover_.acquire();

    // The small data goes out while the row is on its way in.
    if (rows > 0) mover_.fetch(piece_ref.x, args_.split.bytes(piece_ref.piece));
    if (piece_ref.piece == 0) send_records(piece_ref.token);
    send_scales(piece_ref, slots, slot);
    if (in_ring) write_meta(ring_slot, piece_ref.token, position_at);
    meanwhile();
    if (rows > 0) {
      mover_.scatter(rows, [&](int i) {
        return i < destinations_ ? destination(i).x : slot(i - destinations_);
      });
    }

    if (slots == 0) return;  // The call's `done` signal covers rows written in place.
    if (!SHUTTLE_FAULT(slot_published_before_its_row)) mover_.flush();
    for (const int local_rank : strided(warp_, in_ring ? context_.local_ranks() : 0)) {
      if (pulls(piece_ref.node, local_rank))
        ring_to(piece_ref.node, local_rank).publish(piece_ref.index);
    }
  }

 private:
  using Destination = DispatchScratch<V>::Destination;

  [[nodiscard]] SHUTTLE_HD bool pulls(int node, int local_rank) const {
    return there(node, local_rank).pieces > 0;
  }
  [[nodiscard]] SHUTTLE_HD const Destination& destination(int i) const {
    return scratch_.destinations[i];
  }

  /// Lists the ranks that receive the piece in place. Returns whether any other will read it from
  /// the send ring; this rank reads its own tokens where they are.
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
          if (position < 0 || !pulls(node, local_rank)) return position >= 0;
          pulled |= context_.rank_at(node, local_rank) != context_.rank;
          return false;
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
  SHUTTLE_HD void send_scales(const PieceRef& piece_ref, int slots, SlotAt slot) {
    const ScaleSource& source = piece_ref.scales;
    const int bytes = args_.scale_split.bytes(piece_ref.piece);
    if (bytes == 0) return;
    with_unit(source.unit, [&]<typename U>(U /*unit*/) {
      pipeline(
          warp_, bytes / U::kSize,
          [&](int unit) { return U::load(source.data + unit * source.unit_stride); },
          [&](int unit, const U& value) {
            for (int i = 0; i < destinations_; ++i) {
              const Destination& to = destination(i);
              value.store(peers_.tensors[to.local_rank].scales +
                          args_.scale_split.offset(to.row, piece_ref.piece) + unit * U::kSize);
            }
            for (int i = 0; i < slots; ++i)
              value.store(slot(i) + args_.scales_in_slot() + unit * U::kSize);
          });
    });
  }

  int destinations_ = 0;
  std::uint64_t traffic_ = 0;
};

}  // namespace shuttle::protocol::throughput
