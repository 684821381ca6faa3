// The throughput calls on tensors. Each checks its inputs, allocates its results and launches.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/calls/framework.hpp"
#include "runtime/calls/row_guess.hpp"

namespace shuttle::runtime {

struct LayoutResult {
  TensorRef tokens_per_rank;
  TensorRef tokens_per_node;  // Only across nodes.
  TensorRef tokens_per_expert;
  TensorRef token_in_rank;
};

LayoutResult layout(const TensorCall& call, Object ids, int experts);

/// As in `ExpertLists`, with as many slots as a token can fill: ranks must agree on their number,
/// and no host knows how many the map needs.
struct ListedExperts {
  TensorRef ids;
  TensorRef weights;
};

ListedExperts list_experts(const TensorCall& call, Object map, Object probs);

/// A `Handle` whose memory is in tensors.
struct TensorHandle {
  Object routes = nullptr;
  Object token_rows = nullptr;  // Expert-major only.
  std::int64_t tokens = 0;
  std::int64_t rows = 0;
  int experts = 0;
  int topk = 0;
  Order order = Order::kRankMajor;
  int alignment = 1;
  bool has_spare_rows = false;  // Whether `rows` is a caller's `max_rows`.
  int padding = 0;              // At least the rows of padding that follow the last token's.
};

TensorRef spread_weights(const TensorCall& call, Object weights, const TensorHandle& handle);

struct Payload {
  Object x = nullptr;
  Object scales = nullptr;
  Object ids = nullptr;  // With a handle, the plan's: rank-major order needs them for weights.
  Object weights = nullptr;
  bool backward = false;
  bool clear_spare_rows = false;
  Quantization quantization = Quantization::kNone;
  bool column_major_scales = false;
  Object global_scale = nullptr;
};

/// As in `RowFactors`.
struct FactorRequest {
  Object factors = nullptr;
  Object combined_rows = nullptr;
};

/// As in `Routing`.
struct RoutingRequest {
  int experts = 0;
  Order order = Order::kRankMajor;
  int alignment = 1;
  std::optional<std::int64_t> max_rows{};
  Object token_in_rank = nullptr;
  Object tokens_per_expert = nullptr;
  Object total_counts = nullptr;
  // Which copies of the plan's tables to make.
  bool counts = true;
  bool padded_counts = false;
  bool source_ends = false;
  Overflow overflow = Overflow::kError;
  bool overflowed_here = false;  // Whether to give that flag.
};

struct ReceivedRows {
  TensorRef x;
  TensorRef scales;
  TensorRef ids;
  TensorRef weights;
  // Only from a new dispatch.
  TensorRef token_rows;
  TensorRef source_tokens;
  TensorRef factor_gradients{};  // Only with `combined_rows`.
};

struct DispatchResult {
  ReceivedRows received;
  TensorHandle handle;
  TensorRef counts;
  TensorRef padded_counts;
  TensorRef source_ends;
  TensorRef overflowed;  // Only if rows may be dropped.
  TensorRef overflowed_here;
  std::vector<std::int32_t> host_counts;
};

/// Plans and dispatches. With a `guess` it may launch before the counts have reached the host.
DispatchResult dispatch(const TensorCall& call, const Payload& payload,
                        const RoutingRequest& request, RowGuess* guess);

/// With factors the results have a row for each factor.
ReceivedRows dispatch_again(const TensorCall& call, const Payload& payload,
                            const TensorHandle& handle, const FactorRequest& request = {});

struct CombineRequest {
  Object x = nullptr;
  Object weights = nullptr;
  std::array<Object, 2> biases{};
  Object order_by = nullptr;
  bool backward = false;
  Object factors = nullptr;
  PartialSums partial_sums = PartialSums::kAll;
};

struct CombineResult {
  TensorRef x;
  TensorRef weights;
};

CombineResult combine(const TensorCall& call, const CombineRequest& request,
                      const TensorHandle& handle);

/// The routes have room for a multiple of this many tokens. They so grow by equal steps, and a
/// compiler can know their size for a symbolic number of tokens.
inline constexpr int kRouteStep = 512;

std::int64_t route_words(const Communicator& communicator, std::int64_t tokens, int experts,
                         int topk, Order order);

/// The most rows that a rank can receive if none sends more than `max_tokens`.
std::int64_t worst_case_rows(int ranks, std::int64_t max_tokens, int experts, int topk, Order order,
                             int alignment);

}  // namespace shuttle::runtime
