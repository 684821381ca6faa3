// What reference.hpp is to the throughput mode. Results are whole arrays, with `kBlank` wherever
// nothing may be written.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "support/reference.hpp"

namespace shuttle::test {

/// The rows of an expert-major routing, each expert's in an array of a fixed capacity.
struct LowLatencyRouting : RoutingCase {
  /// By default, the rank that has the most tokens has as many as it may.
  explicit LowLatencyRouting(const RoutingSpec& routing, int spare_tokens = 0);

  [[nodiscard]] int capacity() const { return spec.ranks() * max_tokens; }
  /// Of a rank's [local, capacity].
  [[nodiscard]] std::int64_t rows_held(int rank) const {
    return std::ssize(ranks[rank].counts) * capacity();
  }

  int max_tokens;
  std::vector<std::vector<int>>
      row_indices;  // For each rank, where in that array each of its rows is.
};

struct LowLatencyDispatchSpec {
  int hidden = 128;
  Type type = Type::kBFloat16;
  Quantization quantization = Quantization::kNone;
  bool optional_outputs = true;
  std::uint64_t seed = 4;

  // These need a quantisation.
  std::optional<ScaleLayout> scale_layout{};
  int prequantized_percent = 0;  // Of the ranks: those pass any bytes as rows and scales.
  bool token_scales = false;
};

struct RankLowLatencyDispatch {
  Bytes x;
  std::optional<Bytes> scales{};  // If `x` is quantised already.
  std::optional<float> global_scale{};
  Bytes token_scales{};

  Bytes x_out{};
  Bytes scales_out{};
  Bytes token_scales_out{};
  Bytes sources_out{};
  std::vector<std::int64_t> runs_out{};
};

struct LowLatencyDispatchCase {
  LowLatencyDispatchCase(const LowLatencyRouting& routing, const LowLatencyDispatchSpec& dispatch);

  /// Works out the results again, after a test has changed the inputs.
  void solve(const LowLatencyRouting& routing);

  LowLatencyDispatchSpec spec;
  std::vector<RankLowLatencyDispatch> ranks;
};

struct LowLatencyCombineSpec {
  int hidden = 128;
  Type type = Type::kBFloat16;
  int padding = 0;  // Elements between rows.
  /// If given, the call gets ids, in which some slots now hold -1 or the id of another slot.
  std::optional<Type> id_type{};
  bool logfmt = false;
  bool fp8 = false;
  bool waits = true;
  std::uint64_t seed = 5;
  /// If given, the call has a gate with these `block_rows`, whose awaited counters have all come.
  std::optional<int> gate_block_rows{};
};

/// As in `RankCombine`, the input owes nothing to a dispatch.
struct RankLowLatencyCombine {
  Bytes rows;  // [rows, hidden]: those that the rank received, with no gaps.
  std::vector<float> weights;
  std::vector<std::int64_t> ids;

  Bytes x{};  // `rows` at their indices, with NaN between them. It ends with its last row.
  Bytes x_out{};
  /// LogFMT: the bounds of each element. They are equal where nothing may be lost.
  std::vector<float> least{};
  std::vector<float> most{};
};

/// Consecutive rows of a combine's input, and the counter of a gate that stands for them.
struct GatedRows {
  int counter;
  int first;  // In [local, capacity].
  int count;
};

/// One for each counter that a rank's gate awaits.
std::vector<GatedRows> gated_rows(const LowLatencyRouting& routing, int rank, int block_rows);

struct LowLatencyCombineCase {
  LowLatencyCombineCase(const LowLatencyRouting& routing, const LowLatencyCombineSpec& combine);

  /// Works out `x` and the results again, after a test has changed the inputs.
  void solve(const LowLatencyRouting& routing);

  LowLatencyCombineSpec spec;
  std::vector<RankLowLatencyCombine> ranks;
};

}  // namespace shuttle::test
