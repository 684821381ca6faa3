// Collects the parts of one piece of a token from its ranks in this node: in place where they can
// be reached, and otherwise from a ring. This rank's own rows are always read in place.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "protocol/throughput/combine/row_reader.hpp"

namespace shuttle::protocol::throughput {

/// One warp's lists.
template <Variant V>
struct CombineScratch {
  /// One local peer's part of the current piece.
  struct Part {
    const std::byte* x;  // Null if it is this rank's, and has yet to be weighed or summed.
    std::int16_t local_rank;
    std::int16_t sum_order;
    std::int32_t index;  // In the ring from it, or -1 if there is none.
  };

  PerLocalRank<Part> parts;
  WarpClaims<V> claims;
  RowList listed;
};

template <Warp W, Mover M, Variant V>
using CombineRole = Role<W, M, V, CombineArgs, CombineScratch<V>>;

/// Whether every local peer's input stayed valid while this rank read it. A peer can give up
/// waiting for this rank, and let its caller overwrite that input. It posts its abort message
/// first, so one check after the last read is enough.
template <ThreadGroup T, Variant V>
SHUTTLE_HD bool inputs_held(const T& group, const Call<V>& call) {
  if (SHUTTLE_FAULT(abandoned_input_summed)) return true;
  if (is_leader(group)) full_fence();
  return group.all(!is_leader(group) || !call.abort_received());
}

/// A stable sort. The lists are short, so one thread does it.
template <Warp W, typename Item>
SHUTTLE_HD void sort_by_sum_order(const W& warp, Item* items, int count) {
  for (const int i : range(is_leader(warp) ? count : 0)) {
    const Item item = items[i];
    int at = i;
    for (; at > 0 && items[at - 1].sum_order > item.sum_order; --at) items[at] = items[at - 1];
    items[at] = item;
  }
  warp.sync();
}

template <Warp W, Mover M, Variant V>
class Collector : public RowReader<W, M, V, CombineScratch<V>> {
  using Base = RowReader<W, M, V, CombineScratch<V>>;

 protected:
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_from, Base::scratch_,
      Base::there, Base::traffic_, Base::warp_;

  SHUTTLE_HD explicit Collector(const CombineRole<W, M, V>& role) : Base(role) {}

  /// Lists the parts in the order of the sum. `entry_at(local_rank)` finds the token at that local
  /// peer; its source is in `node`.
  template <typename EntryAt>
  SHUTTLE_HD void list_parts(int node, int piece, EntryAt entry_at) {
    GatherEntry entry(-1);
    bool uses_ring = false;
    bool reordered = false;
    node_ = node;
    listed_bytes_ = 0;
    int own = -1;
    parts_ = compact(
        warp_, context_.local_ranks(),
        [&](int local_rank) {
          entry = entry_at(local_rank);
          return entry.position() >= 0;
        },
        [&](int i, int local_rank) {
          const int position = entry.position();
          const TokenRange& token_range = there(node, local_rank);
          const std::byte* x = peers_.tensors[local_rank].x;
          const int index = token_range.pieces > 0 ? position * args_.split.pieces + piece : -1;
          if (x != nullptr && !args_.routes.expert_major) {
            x += args_.split.offset(token_range.first + position, piece);
          } else {
            x = index < 0 ? nullptr : ring_from(node, local_rank).slot(index);
          }
          part(i) = {x, static_cast<std::int16_t>(local_rank),
                     static_cast<std::int16_t>(entry.sum_order()), index};
          uses_ring |= index >= 0;
          reordered |= entry.sum_order() != 0;
          if (local_rank == context_.local_rank()) {
            own = token_range.first + position;
          } else {
            listed_bytes_ += args_.split.bytes(piece) + args_.meta_bytes();
          }
        });
    own_token_ = static_cast<int>(warp_.reduce_or(own + 1)) - 1;
    any_ring_ = !warp_.all(!uses_ring);
    if (!warp_.all(!reordered)) sort_by_sum_order(warp_, scratch_.parts.data(), parts_);
  }

  /// What keeps the parts from being read, if anything.
  [[nodiscard]] SHUTTLE_HD std::optional<Step> obstacle(int piece) {
    if (any_ring_) {
      const int missing = first_unready(warp_, parts_, [&](int i) {
        return part(i).index < 0 || ring(i).readable(part(i).index);
      });
      if (missing >= 0) return Step::needs_rows_from(context_.local_peer(part(missing).local_rank));
      const int stray = args_.routes.expert_major ? follow_meta(piece) : -1;
      if (stray >= 0) return Step::rejects(context_.local_peer(part(stray).local_rank));
    }
    if (any_ring_ || context_.spans_nodes()) mover_.acquire();
    return std::nullopt;
  }

  [[nodiscard]] SHUTTLE_HD int parts() const { return parts_; }
  [[nodiscard]] SHUTTLE_HD const std::byte* row(int i) const { return part(i).x; }

  /// Adds `biases` of the call's, at `offset` in them, and then the parts. This rank's own rows are
  /// first added and rounded, as they would be for a peer.
  SHUTTLE_HD void add_parts(int piece, std::byte* to, int biases = 0, std::int64_t offset = 0) {
    const bool folds = own_token_ >= 0 && (args_.routes.expert_major || args_.rank_weighs);
    const int own = folds ? this->list_summed_rows(own_token_, 1) : 0;
    const int first_part = own + biases;
    const int count = max(first_part + parts_, 1);
    const auto summand = [&](int i) -> Summand {
      if (i < own) return {this->listed_piece(i, piece), this->listed().factors[i]};
      std::byte* const end = i + 1 == count ? to : nullptr;
      if (i < first_part) return {args_.bias[i - own] + offset, 1, end};
      return {parts_ == 0 ? nullptr : row(i - first_part), 1, end};
    };
    mover_.sum(args_.type, count, args_.split.bytes(piece), summand, own);
  }
  [[nodiscard]] SHUTTLE_HD float total_weight(int slot) const {
    float total = 0;
    for (int i = 0; i < parts_; ++i) {
      total += part(i).local_rank == context_.local_rank()
                   ? this->own_weight(std::int64_t{own_token_} * args_.topk + slot)
                   : meta(i).weights[slot];
    }
    return total;
  }

  /// Returns the parts' credits, once they have been added.
  SHUTTLE_HD void release_parts() {
    traffic_ += listed_bytes_;
    if (!any_ring_) return;
    mover_.flush();  // The credits say that the slots have been read.
    for (const int i : strided(warp_, parts_)) {
      if (part(i).index >= 0)
        ring(i).release(part(i).index, there(node_, part(i).local_rank).pieces);
    }
  }

 private:
  using Part = CombineScratch<V>::Part;

  [[nodiscard]] SHUTTLE_HD Part& part(int i) const { return scratch_.parts[i]; }
  [[nodiscard]] SHUTTLE_HD Ring<V> ring(int i) const {
    return ring_from(node_, part(i).local_rank);
  }
  [[nodiscard]] SHUTTLE_HD const SlotMeta& meta(int i) const {
    return args_.meta(ring(i).slot(part(i).index));
  }

  /// Points each part that is read in place at its row. Returns a part whose SlotMeta names a row
  /// that its rank does not have, or -1.
  SHUTTLE_HD int follow_meta(int piece) {
    return first_unready(warp_, parts_, [&](int i) {
      const int number = part(i).index < 0 ? SlotMeta::kInSlot : meta(i).row;
      if (number == SlotMeta::kInSlot) return true;
      part(i).x = peers_.piece_at(part(i).local_rank, args_.split, number, piece);
      return part(i).x != nullptr;
    });
  }

  int node_ = 0;
  int parts_ = 0;
  int own_token_ = -1;  // Among those that this rank received, if it has a part.
  bool any_ring_ = false;
  int listed_bytes_ = 0;  // This thread's part of what comes from other ranks.
};

}  // namespace shuttle::protocol::throughput
