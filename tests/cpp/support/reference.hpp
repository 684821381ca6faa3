// Seeded inputs for a whole group, and the results that they must give. It works in one thread on
// plain lists, and takes only the names of types and orders from the library.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shuttle/communicator.hpp"
#include "support/bytes.hpp"

namespace shuttle::test {

/// What `plan` is given besides the ids. All but the first need rank-major order.
enum class RouteBy : std::uint8_t {
  kIds,
  kLayout,   // The results of `layout`.
  kOwnMask,  // A token_in_rank that has nothing to do with the ids.
};

struct RoutingSpec {
  std::vector<int> tokens;  // Of each rank.
  int experts = 8;
  int topk = 2;
  Type id_type = Type::kInt64;
  Order order = Order::kRankMajor;
  int alignment = 1;
  RouteBy route_by = RouteBy::kIds;
  std::optional<int> spare_rows{};  // If given, max_rows exceeds the rows received by this.
  int none_percent = 10;            // Of the slots, which hold -1.
  int hot_percent = 10;             // Of the others, which all hold the last expert.
  std::optional<int> only_to{};     // If given, each token names this rank's experts in turn.
  std::uint64_t seed = 1;
  std::optional<int> ranks_per_node{};  // If given, `layout` also counts the tokens of each node.
  /// Empty, or for each rank. A rank that has one drops rows, and its max_rows is this share of
  /// those that it would otherwise hold.
  std::vector<std::optional<int>> room_percent{};

  [[nodiscard]] int ranks() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] int node_size() const { return ranks_per_node.value_or(ranks()); }
  [[nodiscard]] int nodes() const { return ranks() / node_size(); }
  [[nodiscard]] bool expert_major() const { return order == Order::kExpertMajor; }
  [[nodiscard]] bool drops(int rank) const { return !room_percent.empty() && room_percent[rank]; }
  [[nodiscard]] int owner(std::int64_t expert) const {
    return expert < 0 ? -1 : static_cast<int>(expert * ranks() / experts);
  }
  [[nodiscard]] std::vector<int> experts_of(int rank) const;
};

/// A received row. Padding has source -1, and only expert-major rows have an expert.
struct Row {
  int source = -1;
  int token = -1;
  int expert = -1;
};

struct RankRouting {
  std::vector<std::int64_t> ids;            // [tokens, topk]
  std::vector<std::uint8_t> token_in_rank;  // [tokens, ranks]
  std::vector<std::int32_t> tokens_per_rank;
  std::vector<std::int32_t> tokens_per_expert;
  std::vector<std::int32_t> tokens_per_node;

  // The first two, without what was dropped.
  std::vector<std::int64_t> kept_ids;
  std::vector<std::uint8_t> kept_in_rank;

  std::vector<Row> rows;
  std::int64_t rows_held = 0;  // With the spare ones.
  std::vector<std::int32_t> counts;
};

struct RoutingCase {
  explicit RoutingCase(RoutingSpec routing);

  [[nodiscard]] std::span<const std::int64_t> kept_ids(int rank, int token) const {
    return row_of(ranks[rank].kept_ids, token, spec.topk);
  }
  [[nodiscard]] bool reaches(int rank, int token, int target) const {
    return row_of(ranks[rank].kept_in_rank, token, spec.ranks())[target] != 0;
  }

  RoutingSpec spec;
  std::vector<RankRouting> ranks;
  std::vector<std::int32_t> source_ends;
  bool overflowed = false;
};

/// Ids as an array of int32 or int64.
Bytes pack_ids(const std::vector<std::int64_t>& ids, Type type);

struct ScaleSpec {
  Type type = Type::kFloat32;
  int columns = 1;
  bool column_major = false;
  int step = 1;     // The smaller stride.
  int padding = 0;  // What the larger stride has beyond what it needs.

  [[nodiscard]] std::int64_t row_stride() const {
    return column_major ? step : columns * step + padding;
  }
  [[nodiscard]] std::int64_t column_stride(int tokens) const {
    return column_major ? tokens * step + padding : step;
  }
};

/// What each rank chooses for its own output.
struct OutputSpec {
  bool factors = false;
  bool gradients = false;               // Of the factors.
  std::optional<int> column_padding{};  // If given, scales are column-major, with this gap.
  bool clear_spare_rows = false;
};

struct DispatchSpec {
  int hidden = 64;
  Type type = Type::kBFloat16;
  std::optional<ScaleSpec> scales{};
  bool ids = true;      // Rank-major only.
  bool weights = true;  // Rank-major weights need ids.
  bool sources = true;
  std::uint64_t seed = 2;
  Quantization quantization = Quantization::kNone;
  std::vector<OutputSpec> outputs{OutputSpec{}};  // The ranks take these in turn.

  [[nodiscard]] const OutputSpec& output(int rank) const { return outputs[rank % outputs.size()]; }
  // Of the output.
  [[nodiscard]] std::int64_t row_bytes() const;
  [[nodiscard]] int scale_columns() const;
  [[nodiscard]] int scale_bytes() const { return scales ? size_of(scales->type) : 4; }
};

/// Results that were not asked for are empty. `x_out`, `scales_out` and `gradients_out` end before
/// spare rows that are not cleared, whose contents are not specified.
struct RankDispatch {
  Bytes x;
  Bytes scales;
  std::vector<float> weights;
  // NaN in padding and spare rows.
  std::vector<float> factors;
  Bytes combined_rows;
  float global_scale = 0;  // NVFP4.

  Bytes x_out;
  Bytes scales_out;  // Row-major.
  std::vector<float> gradients_out;
  std::vector<std::int64_t> ids_out;
  std::vector<float> weights_out;
  std::vector<std::int32_t> sources_out;
};

struct DispatchCase {
  DispatchCase(const RoutingCase& routing, DispatchSpec dispatch);

  DispatchSpec spec;
  std::vector<RankDispatch> ranks;
};

struct CombineSpec {
  int hidden = 64;
  Type type = Type::kBFloat16;
  bool weights = true;
  bool first_bias = false;
  bool second_bias = false;
  std::uint64_t seed = 3;
  bool by_slot = false;  // Whether the ids order the sum.
  bool factors = false;
  PartialSums partial_sums = PartialSums::kAll;
};

/// The input owes nothing to a dispatch, so two mistakes cannot cancel. Its padding and spare rows
/// are NaN, which would show in any sum.
struct RankCombine {
  Bytes x;
  std::vector<float> weights;
  std::vector<float> factors;  // Ones, if the call has none.
  Bytes first_bias;
  Bytes second_bias;

  Bytes x_out;
  std::vector<float> weights_out;
};

struct CombineCase {
  CombineCase(const RoutingCase& routing, const CombineSpec& combine);

  CombineSpec spec;
  std::vector<RankCombine> ranks;
};

}  // namespace shuttle::test
