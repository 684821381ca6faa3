// Writes one piece of a token to all its ranks in this node: to its final row where that can be
// reached, and otherwise to a ring.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/base/vector_access.hpp"
#include "protocol/throughput/dispatch/arguments.hpp"
#include "protocol/throughput/worker.hpp"

namespace shuttle::protocol::throughput {

/// One warp's lists.
template <Variant V>
struct DispatchScratch {
  /// Where the current piece goes on one local peer.
  struct Destination {
    std::byte* x;
    std::byte* scales;
    std::uint32_t* record;  // Null if another piece of the token carries it.
    std::int32_t local_rank;
    std::int32_t index;  // In the ring to it, or -1 if there is none.
  };

  PerLocalRank<Destination> destinations;
  std::array<TopkEntry, kMaxTopK> topk_entries;
  WarpClaims<V> claims;
  std::array<std::int32_t, kMaxBatch> rows;
};

template <Warp W, Mover M, Variant V>
using DispatchRole = Role<W, M, V, DispatchArgs, DispatchScratch<V>>;

/// A piece to scatter: in this rank's input, or in a slot of an RDMA ring.
struct PieceRef {
  int node;   // Of its source.
  int token;  // On its source.
  int piece;
  const std::byte* x;
  ScaleSource scales;  // From the piece's first.
};

/// The token's `topk_entries` must be in the scratch before its destinations are listed.
template <Warp W, Mover M, Variant V>
class Scatterer : protected DispatchRole<W, M, V> {
  using Base = DispatchRole<W, M, V>;

 public:
  [[nodiscard]] SHUTTLE_HD std::uint64_t traffic() const { return traffic_; }

 protected:
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_to, Base::scratch_,
      Base::there, Base::warp_;

  SHUTTLE_HD explicit Scatterer(const Base& role) : Base(role) {}

  /// `position_at(local_rank)` is the token's position among those that the local peer receives
  /// from its source, or -1. Returns a local peer that lacks the token's row, or -1.
  template <typename PositionAt>
  [[nodiscard]] SHUTTLE_HD int list_destinations(int node, int piece, PositionAt position_at) {
    int position = -1;
    bool uses_ring = false;
    listed_bytes_ = 0;
    destinations_ = compact(
        warp_, context_.local_ranks(),
        [&](int step) {
          position = position_at(context_.staggered_local_rank(step));
          return position >= 0;
        },
        [&](int i, int step) {
          const Destination destination =
              make_destination(node, piece, context_.staggered_local_rank(step), position);
          scratch_.destinations[i] = destination;
          uses_ring |= destination.index >= 0;
          if (destination.local_rank == context_.local_rank()) return;
          listed_bytes_ += args_.split.bytes(piece) + args_.scale_split.bytes(piece) +
                           (destination.record == nullptr ? 0 : args_.record.bytes());
        });
    any_ring_ = !warp_.all(!uses_ring);
    if (!args_.routes.expert_major) return -1;
    const int lacking =
        find_first(warp_, destinations_, [&](int i) { return destination(i).x == nullptr; });
    return lacking < 0 ? -1 : context_.local_peer(destination(lacking).local_rank);
  }

  /// The first local peer whose ring has no room for the piece, or -1.
  [[nodiscard]] SHUTTLE_HD int awaited_local_peer(int node) const {
    if (!any_ring_) return -1;
    const int full = first_unready(warp_, destinations_, [&](int i) {
      return destination(i).index < 0 ||
             ring_to(node, destination(i).local_rank).writable(destination(i).index);
    });
    return full < 0 ? -1 : context_.local_peer(destination(full).local_rank);
  }

  /// Writes the piece to its destinations, and to `slots` further slots that `slot_at(i)` finds.
  /// Those are complete when it returns, and `meanwhile()` may add to them.
  template <typename SlotAt, typename Meanwhile>
  SHUTTLE_HD void scatter(const PieceRef& piece_ref, int slots, SlotAt slot_at,
                          Meanwhile meanwhile) {
    const int count = destinations_ + slots;
    if (count == 0) return;
    if (any_ring_ || context_.spans_nodes()) mover_.acquire();
    const auto is_destination = [&](int i) { return slots == 0 || i < destinations_; };

    // The small data goes out while the row is on its way in.
    mover_.fetch(piece_ref.x, args_.split.bytes(piece_ref.piece));
    send_records(piece_ref.token);
    send_scales(piece_ref, count, [&](int i) {
      return is_destination(i) ? destination(i).scales
                               : slot_at(i - destinations_) + args_.scales_in_slot();
    });
    meanwhile();
    mover_.scatter(count, [&](int i) {
      return is_destination(i) ? destination(i).x : slot_at(i - destinations_);
    });
    traffic_ += listed_bytes_;

    if (!any_ring_ && slots == 0) return;  // The call's `done` signal covers rows written in place.
    if (!SHUTTLE_FAULT(slot_published_before_its_row)) mover_.flush();
    for (const int i : strided(warp_, destinations_)) {
      if (destination(i).index >= 0)
        ring_to(piece_ref.node, destination(i).local_rank).publish(destination(i).index);
    }
  }

 private:
  using Destination = DispatchScratch<V>::Destination;

  [[nodiscard]] SHUTTLE_HD const Destination& destination(int i) const {
    return scratch_.destinations[i];
  }

  /// In expert-major order a token travels to its first slot's row; the receiver spreads it.
  [[nodiscard]] SHUTTLE_HD int first_row_on(int rank) const {
    int slot = 0;
    while (slot + 1 < args_.record.topk && scratch_.topk_entries[slot].owner != rank) ++slot;
    return scratch_.topk_entries[slot].target;
  }

  [[nodiscard]] SHUTTLE_HD Destination make_destination(int node, int piece, int local_rank,
                                                        int position) const {
    const TokenRange& token_range = there(node, local_rank);
    const int received = token_range.first + position;
    Destination destination{nullptr, nullptr, nullptr, local_rank, -1};
    std::byte* record = nullptr;
    if (token_range.pieces > 0) {
      destination.index = position * args_.split.pieces + piece;
      destination.x = ring_to(node, local_rank).slot(destination.index);
      destination.scales = destination.x + args_.scales_in_slot();
      record = destination.x + args_.record_in_slot();
    } else if (piece == 0) {
      record = context_.window(local_rank) + args_.record_offset(received);
    }
    destination.record = reinterpret_cast<std::uint32_t*>(record);
    if (const Tensors& tensors = peers_.tensors[local_rank]; tensors.x != nullptr) {
      const int row =
          args_.routes.expert_major ? first_row_on(context_.local_peer(local_rank)) : received;
      if (args_.routes.expert_major && (row < 0 || row >= peers_.rows[local_rank]))
        return {nullptr, nullptr, nullptr, local_rank, -1};
      destination.x = tensors.x + args_.split.offset(row, piece);
      destination.scales = tensors.scales + args_.scale_split.offset(row, piece);
    }
    return destination;
  }

  SHUTTLE_HD void send_records(int token) {
    const int topk = args_.record.topk;
    for (const int word : strided(warp_, args_.record.words())) {
      // A word has one value for the rank that owns its slot's expert, and another for the rest.
      int owner = -1;
      std::uint32_t for_owner = 0;
      auto for_others = static_cast<std::uint32_t>(token);
      if (word < args_.record.token_word()) {
        const TopkEntry& topk_entry = scratch_.topk_entries[word < topk ? word : word - topk];
        // Unsigned, since a ForwardMeta from the network may hold any owner.
        owner = static_cast<int>(static_cast<unsigned>(topk_entry.owner) - context_.local_peer(0));
        for_owner = word < topk ? static_cast<std::uint32_t>(topk_entry.target) : topk_entry.weight;
        for_others = word < topk ? static_cast<std::uint32_t>(kNoExpert) : 0;
      }
      for (int i = 0; i < destinations_; ++i) {
        std::uint32_t* record = destination(i).record;
        if (record != nullptr)
          record[word] = destination(i).local_rank == owner ? for_owner : for_others;
      }
    }
  }

  template <typename To>
  SHUTTLE_HD void send_scales(const PieceRef& piece_ref, int count, To to) {
    const ScaleSource& source = piece_ref.scales;
    const int bytes = args_.scale_split.bytes(piece_ref.piece);
    if (bytes == 0) return;
    with_unit(source.unit, [&]<typename U>(U /*unit*/) {
      pipeline(
          warp_, bytes / U::kSize,
          [&](int unit) { return U::load(source.data + unit * source.unit_stride); },
          [&](int unit, const U& value) {
            for (int i = 0; i < count; ++i) value.store(to(i) + unit * U::kSize);
          });
    });
  }

  int destinations_ = 0;
  bool any_ring_ = false;
  int listed_bytes_ = 0;  // This thread's part of what goes to other ranks.
  std::uint64_t traffic_ = 0;
};

}  // namespace shuttle::protocol::throughput
