// A handle's memory: where each token goes. It does not depend on the payload, on the number of
// SMs or on any address in a communicator.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/base/atomics.hpp"
#include "protocol/base/expert_placement.hpp"
#include "protocol/base/layout_builder.hpp"
#include "protocol/base/topology.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol::throughput {

inline constexpr int kTileTokens = 32;

/// Which of 32 consecutive tokens chose one target, and how many chose it before them.
struct alignas(8) Tile {
  Counter<std::uint32_t> chosen;
  std::int32_t before;
};

/// A bitmap of tokens by targets (ranks, nodes or experts), with prefix sums. One 8-byte load gives
/// a token's position among those that chose the same target.
struct Bitmap {
  Tile* tiles;
  int targets;

  [[nodiscard]] SHUTTLE_HD Tile& tile(int index, int target) const {
    return tiles[static_cast<std::int64_t>(index) * targets + target];
  }
  SHUTTLE_HD void mark(int token, int target) const {
    tile(token / kTileTokens, target).chosen.set_bits(1U << (token % kTileTokens));
  }
  /// -1 if the token did not choose the target.
  [[nodiscard]] SHUTTLE_HD int position(int token, int target) const {
    const Tile entry = tile(token / kTileTokens, target);
    const int bit = token % kTileTokens;
    const bool chosen = (entry.chosen.word >> bit & 1U) != 0;
    return chosen ? entry.before + popcount_below(entry.chosen.word, bit) : -1;
  }
  /// How many earlier tokens chose the target.
  [[nodiscard]] SHUTTLE_HD int before(int token, int target) const {
    const Tile entry = tile(token / kTileTokens, target);
    return entry.before + popcount_below(entry.chosen.word, token % kTileTokens);
  }
  /// The inverse of `position`, by a binary search of the first `count` tiles.
  [[nodiscard]] SHUTTLE_HD int token_at(int position, int target, int count) const {
    int index = 0;
    for (; count > 1; count -= count / 2) {
      if (tile(index + count / 2, target).before <= position) index += count / 2;
    }
    const Tile entry = tile(index, target);
    std::uint32_t chosen = entry.chosen.word;
    for (int skipped = entry.before; skipped < position; ++skipped) chosen &= chosen - 1;
    return index * kTileTokens + lowest_bit(chosen);
  }
};

struct alignas(16) Summary {
  std::uint64_t id;         // Names the plan on every rank; 0 if it failed.
  std::int32_t rank;        // Whose plan it is,
  std::int16_t ranks;       // and in a group of what size
  std::int16_t nodes;       // and shape.
  std::int32_t tokens_out;  // Tokens that this rank sends,
  std::int32_t tokens_in;   // and that it receives.
  std::int32_t rows_in;     // Rows that those fill, padding included,
  std::int32_t rows_used;   // and without the padding after the last.
  std::int32_t max_tokens;  // The most that any rank has.
  std::int32_t dispatched;  // Whether a dispatch has completed, and so filled in the token rows.

  /// If not, the rest of the handle is laid out for another group and must not be touched.
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD bool belongs_to(const BasicTopology<V>& topology) const {
    return rank == topology.rank && ranks == topology.ranks && nodes == topology.nodes();
  }
};

struct RouteShape {
  int tokens;
  int topk;
  Placement placement;
  bool expert_major;
  int alignment;
  int nodes;
};

struct Routes : RouteShape {
  Summary* summary;
  std::int32_t* source_ends;  // [source][target]: the target's tokens from sources 0..source.
  Bitmap by_rank;             // Across nodes, the nodes follow the ranks as further targets.
  std::int32_t* counts;       // [local experts]

  /// [source]: the tokens that its relay in this node passes on. On one node, all that it has.
  std::int32_t* tokens_into_node;

  // Across nodes only, by node; 0 for this rank's own.
  std::int32_t* tokens_sent;     // Of this rank's, to that node.
  std::int32_t* tokens_relayed;  // Of its rail peer's there, to this node.

  // Expert-major only.
  std::int32_t* starts;      // [local experts]: each one's first row.
  std::int32_t* first_rows;  // [experts]: the row, on its owner, of this rank's first token.
  Bitmap by_expert;
  std::int16_t* ids;  // [tokens, topk]

  std::size_t bytes;

  /// Lays the arrays out from `memory`. Null memory serves to learn `bytes`.
  static Routes at(void* memory, const RouteShape& shape) {
    Routes routes{};
    static_cast<RouteShape&>(routes) = shape;
    LayoutBuilder take(memory);
    const auto ranks = static_cast<std::size_t>(shape.placement.ranks);
    const auto experts = static_cast<std::size_t>(shape.placement.experts);
    const auto tiles = static_cast<std::size_t>(routes.tiles());
    const int nodes = shape.nodes > 1 ? shape.nodes : 0;
    routes.by_rank.targets = shape.placement.ranks + nodes;
    routes.by_expert.targets = shape.placement.experts;

    take(routes.summary, 1);
    take(routes.source_ends, ranks * ranks);
    take(routes.tokens_into_node, ranks);
    take(routes.tokens_sent, nodes);
    take(routes.tokens_relayed, nodes);
    take(routes.by_rank.tiles, tiles * (ranks + nodes));
    take(routes.counts, ceil_div(experts, ranks));
    if (shape.expert_major) {
      take(routes.starts, ceil_div(experts, ranks));
      take(routes.first_rows, experts);
      take(routes.by_expert.tiles, tiles * experts);
      take(routes.ids, static_cast<std::size_t>(shape.tokens) * shape.topk);
    }
    routes.bytes = take.bytes();
    return routes;
  }

  [[nodiscard]] SHUTTLE_HD int tiles() const { return ceil_div(tokens, kTileTokens); }

  [[nodiscard]] SHUTTLE_HD int node_target(int node) const { return placement.ranks + node; }

  /// Where `source`'s tokens start among those that `target` receives.
  [[nodiscard]] SHUTTLE_HD int first_token(int source, int target) const {
    return source == 0 ? 0 : source_ends[(source - 1) * placement.ranks + target];
  }
  [[nodiscard]] SHUTTLE_HD int tokens_between(int source, int target) const {
    return source_ends[source * placement.ranks + target] - first_token(source, target);
  }
  /// Of a token that `target` receives.
  [[nodiscard]] SHUTTLE_HD int source_of(int token, int target) const {
    int source = 0;
    while (source + 1 < placement.ranks && first_token(source + 1, target) <= token) ++source;
    return source;
  }
};

/// Expert-major, on the receiver: the row of each received token and slot, or -1 where the slot's
/// expert is elsewhere. A slot that repeats an earlier one's expert has that row `flipped`.
struct TokenRows {
  std::int32_t* rows;
  FastDivisor topk;

  [[nodiscard]] SHUTTLE_HD std::int32_t* of(int token) const {
    return rows + static_cast<std::int64_t>(token) * topk;
  }
  /// `entry` counts through the slots of all tokens.
  [[nodiscard]] SHUTTLE_HD int row(std::int64_t entry) const { return unflipped(rows[entry]); }
  /// Whether this slot is the first to name its row, and the row is one of `rows_held`.
  [[nodiscard]] SHUTTLE_HD bool introduces(int token, int slot, std::int64_t rows_held) const {
    const int target = of(token)[slot];
    return target >= 0 && target < rows_held;
  }
};

}  // namespace shuttle::protocol::throughput
