// What a combine's stage is given.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/throughput/transfer.hpp"

namespace shuttle::protocol::throughput {

/// The most top-k slots that the tokens of an expert-major batch may have.
inline constexpr int kMaxSummedRows = 2 * kMaxTopK;

/// What follows the piece in a slot of combine's rings.
struct SlotMeta {
  static constexpr std::int32_t kInSlot = -1;

  std::int32_t row;  // The row of the writer's input to read in place, or kInSlot.
  std::array<float, kMaxTopK + 1> weights;  // After the call's top-k, a term has its factor.
};

/// One word of a gather list: where a token's part lies on one rank, and when it is added.
class GatherEntry {
 public:
  SHUTTLE_HD explicit GatherEntry(std::int32_t word) : word_(word) {}
  SHUTTLE_HD GatherEntry(int position, int sum_order) : word_(position * kMaxTopK + sum_order) {}

  [[nodiscard]] SHUTTLE_HD std::int32_t word() const { return word_; }
  /// The token's position among those of its source at that rank; negative if it has no part there.
  [[nodiscard]] SHUTTLE_HD int position() const { return word_ < 0 ? -1 : word_ / kMaxTopK; }
  [[nodiscard]] SHUTTLE_HD int sum_order() const { return word_ % kMaxTopK; }

 private:
  static_assert(std::int64_t{kMaxTokens} * kMaxTopK <= INT32_MAX);

  std::int32_t word_;
};

/// How many terms a token can have; see `terms/collector.hpp`. All zero with partial sums.
struct TermShape {
  int per_rank;
  int per_node;
  bool by_expert;  // Otherwise each rank gives one.
};

struct CombineArgs : CommonArgs {
  Type type;
  int topk;  // Of the weights; 0 without them.
  int biases;
  TermShape terms;
  bool rank_weighs;  // Whether this rank applies its factors itself.

  const std::byte* x;
  const float* factors;  // Null without them.
  const float* weights;
  std::array<const std::byte*, 2> bias;
  IdArray<const void> order_by;
  int order_slots;  // 0 if the sum goes by rank.

  std::byte* x_out;
  float* weights_out;

  /// The key by which the part of `ranks` ranks from `first` on is ordered in the sum: the token's
  /// last top-k slot among their experts. Parts with equal keys go by rank, so wrong ids can lose
  /// no part.
  [[nodiscard]] SHUTTLE_HD int sum_order(int token, int first, int ranks) const {
    if (order_slots == 0) return 0;
    const int low = routes.placement.first(first);
    const int high = routes.placement.first(first + ranks);
    int last = 0;
    for (const int slot : range(order_slots)) {
      const std::int64_t id = order_by[std::int64_t{token} * order_slots + slot];
      if (id >= low && id < high) last = slot;
    }
    return last;
  }

  [[nodiscard]] SHUTTLE_HD bool returns_terms() const { return terms.per_rank > 0; }
  [[nodiscard]] SHUTTLE_HD int term_meta_bytes() const { return 8 + 4 * topk; }
  [[nodiscard]] SHUTTLE_HD float& factor(std::byte* slot) const { return meta(slot).weights[topk]; }

  /// Whether every token needs a SlotMeta, and so a ring's slot, even if its rows are read in
  /// place.
  [[nodiscard]] SHUTTLE_HD bool needs_meta() const { return routes.expert_major || topk > 0; }
  [[nodiscard]] SHUTTLE_HD int meta_bytes() const { return needs_meta() ? 4 + 4 * topk : 0; }
  [[nodiscard]] SHUTTLE_HD int slot_content_bytes() const {
    return split.piece_bytes + static_cast<int>(sizeof(SlotMeta));
  }
  /// In an RDMA ring, where a SlotMeta is needed only for the weights.
  [[nodiscard]] int rdma_content_bytes() const {
    return split.piece_bytes + (topk > 0 ? meta_bytes() : 0);
  }
  [[nodiscard]] SHUTTLE_HD SlotMeta& meta(std::byte* slot) const {
    return *reinterpret_cast<SlotMeta*>(slot + split.piece_bytes);
  }
};

}  // namespace shuttle::protocol::throughput
