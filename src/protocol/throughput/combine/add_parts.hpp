// A sum within one rank, for callers who had each part of a token come back on its own.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "shuttle/types.hpp"

namespace shuttle::protocol::throughput {

/// Each token's biases and then its parts are added in FP32, from zero and in order, and rounded
/// once. Rows are aligned to `kRowAlignment`.
struct Parts {
  Type type;
  std::int64_t tokens;  // At least one.
  std::int64_t row_bytes;
  int count;  // For each token.

  std::array<const std::byte*, 2> biases;  // [tokens], or null.
  const std::byte* rows;                   // [tokens, count]
  std::byte* sums;                         // [tokens]

  [[nodiscard]] constexpr const std::byte* row(std::int64_t token, int part) const {
    return rows + (token * count + part) * row_bytes;
  }
};

}  // namespace shuttle::protocol::throughput
