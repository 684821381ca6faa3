// The types of a balance plan. For one batch, it copies experts that have many rows into spare
// *slots* of ranks that have few, within each node. Such a copy is a *replica*.
#pragma once

#include <cstdint>
#include <optional>

#include "shuttle/types.hpp"

namespace shuttle {

/// A GPU multiplies about this many rows by an expert in the time that NVLink carries the expert.
inline constexpr std::int64_t kDefaultMinRows = 1024;

/// All but `ids` and `tokens` are the same on every rank.
struct BalanceInput {
  ExpertIds ids{};  // [tokens, topk]
  std::int64_t tokens = 0;
  int experts = 0;
  int replicas = 0;   // The slots of each rank.
  int alignment = 1;  // That of the dispatch. Rows move in multiples of it.
  /// What a replica costs. On average, each must relieve a rank of this many rows above the mean,
  std::int64_t min_rows = kDefaultMinRows;
  std::optional<std::int64_t> max_rows{};  // unless a rank of its node has more rows than this.
  /// Any number for the shapes and order of the weights that will travel. Only their sizes are
  /// compared otherwise.
  std::int64_t checksum = 0;
};

struct BalanceOutput {
  /// [tokens, topk], of the input's type: the physical ids, for an expert-major dispatch.
  void* ids = nullptr;
  /// [ranks, replicas]: the expert in each slot. A rank's ascend, and are followed by -1.
  std::int32_t* experts = nullptr;
  // Optional, [ranks]: each rank's rows without and with the replicas, padding included.
  std::int64_t* rows_before = nullptr;
  std::int64_t* rows_after = nullptr;
};

/// A plan's replicas. Like a `Handle` it lives in the caller's memory, and can be used any number
/// of times.
struct Balance {
  void* memory = nullptr;
  int experts = 0;
  int replicas = 0;

  // What `plan_balance` found. Later calls read neither.
  int physical_experts = 0;  // The number of experts to dispatch with.
  /// The local index of a rank's first slot. Its own experts keep their local indices.
  int first_slot = 0;
};

/// One tensor of the experts: a matrix, a bias or scales. The same on every rank.
struct ExpertShape {
  std::int64_t elements = 0;  // Of one expert, whose bytes must be a multiple of 16.
  Type type = Type::kBFloat16;
  bool backward = false;  // In a fetch: whether its gradients are to be returned.
};

struct WeightGradients {
  const void* slots = nullptr;  // [replicas, elements]. Those of empty slots are not read.
  const void* own = nullptr;    // Optional, [local experts, elements].
};

struct BalanceShape {
  int ranks = 0;
  int ranks_per_node = 0;
  std::int64_t max_tokens = 0;  // The most that any rank sends.
  int topk = 0;
  int experts = 0;
  int replicas = 0;
  int alignment = 1;
};

/// A `max_rows` that no routing overflows, if the balance plan is given it too. On one node, with
/// as many slots as a rank has experts, it is the mean. Throws if the shape is invalid.
std::int64_t balanced_rows(const BalanceShape& shape);

}  // namespace shuttle
