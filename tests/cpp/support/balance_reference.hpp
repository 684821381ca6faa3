// What a balance plan must find, from a sequential planner that moves the rows themselves.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "support/random.hpp"

namespace shuttle::test {

struct BalanceSpec {
  std::vector<int> tokens;  // By rank.
  int ranks_per_node = static_cast<int>(tokens.size());
  int experts = 8;
  int topk = 2;
  int replicas = 2;
  int alignment = 1;
  std::int64_t min_rows = 0;
  std::optional<std::int64_t> max_rows{};

  // So many of the ids name one of `hot_experts` consecutive ones. The others name any, or none.
  int hot_percent = 80;
  int hot_experts = 2;
  int first_hot = 0;
  std::uint64_t seed = 1;

  [[nodiscard]] int ranks() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] int owner(int expert) const { return expert * ranks() / experts; }
  [[nodiscard]] int first_slot() const { return (experts + ranks() - 1) / ranks(); }
  /// A rank's physical ids.
  [[nodiscard]] int ids_per_rank() const { return first_slot() + replicas; }
  [[nodiscard]] std::vector<int> experts_of(int rank) const;

  /// Draws a skew: from none, through one rank's experts, to every token on one expert.
  void draw_skew(Random& random);
};

struct BalanceCase {
  explicit BalanceCase(BalanceSpec from_spec);

  [[nodiscard]] int expert_in(int rank, int slot) const {
    return slot_experts[rank * spec.replicas + slot];
  }

  BalanceSpec spec;
  std::vector<std::vector<std::int64_t>> ids;           // By rank, [tokens, topk].
  std::vector<std::vector<std::int64_t>> physical_ids;  // The same.
  std::vector<std::int32_t> slot_experts;               // [ranks, replicas]
  std::vector<std::int64_t> rows_before;                // [ranks]
  std::vector<std::int64_t> rows_after;
};

}  // namespace shuttle::test
