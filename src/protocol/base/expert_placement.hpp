// Which rank holds which expert, and how a caller's expert ids are read.
#pragma once

#include <cstdint>

#include "protocol/base/fast_divisor.hpp"

namespace shuttle::protocol {

/// Consecutive blocks of experts, whose sizes differ by at most one.
struct Placement {
  int experts = 0;
  int ranks = 0;
  FastDivisor by_experts{experts};
  FastDivisor by_ranks{ranks};

  [[nodiscard]] SHUTTLE_HD bool holds(std::int64_t id) const { return id >= 0 && id < experts; }
  [[nodiscard]] SHUTTLE_HD int owner(int expert) const { return expert * ranks / by_experts; }
  [[nodiscard]] SHUTTLE_HD int first(int rank) const {
    return (rank * experts + ranks - 1) / by_ranks;
  }
  [[nodiscard]] SHUTTLE_HD int count(int rank) const { return first(rank + 1) - first(rank); }
};

inline constexpr int kNoExpert = -1;

/// Maps an expert id or a row number to a value below -1 and back, and leaves -1 as it is. A
/// flipped value marks a top-k slot that repeats the expert of another slot of the same token.
SHUTTLE_HD constexpr int flipped(int target) { return -2 - target; }
SHUTTLE_HD constexpr int unflipped(int target) { return target < -1 ? flipped(target) : target; }

/// An array of int32 or int64 ids.
template <typename Void>
struct IdArray {
  Void* data;
  bool wide;

  [[nodiscard]] SHUTTLE_HD std::int64_t operator[](std::int64_t i) const {
    return wide ? static_cast<const std::int64_t*>(data)[i]
                : static_cast<const std::int32_t*>(data)[i];
  }

  SHUTTLE_HD void prefetch(std::int64_t i) const {
    protocol::prefetch(static_cast<const std::int32_t*>(data) + (wide ? 2 * i : i));
  }

  SHUTTLE_HD void set(std::int64_t i, std::int32_t id) const {
    if (wide) {
      static_cast<std::int64_t*>(data)[i] = id;
    } else {
      static_cast<std::int32_t*>(data)[i] = id;
    }
  }
};

}  // namespace shuttle::protocol
