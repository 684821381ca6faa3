// E2M1, the 4-bit float: a sign in bit 3, and codes 0 to 7 for 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Only
// Blackwell has an instruction for it, so this converts in software, alike on every GPU and CPU.
#pragma once

#include <bit>
#include <cstdint>

#include "protocol/base/floats.hpp"

namespace shuttle::protocol {

struct E2M1 {
  static constexpr int kBits = 4;
  static constexpr float kLargest = 6;

  /// Rounds to nearest even and saturates. NaN, whose sign differs between processors, gives +6.
  SHUTTLE_HD static std::uint32_t narrow(float value) {
    constexpr auto kOne = std::bit_cast<std::uint32_t>(1.0F);
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t size = min(bits & ~kSign, std::bit_cast<std::uint32_t>(kLargest));
    // E2M1's step is half of `power`, which is 1, 2 or 4. That is FP32's step at 2^22 times
    // `power`, so the addition does the rounding, and leaves the number of steps in the low bits.
    const std::uint32_t power = max(size & kInfinity, kOne);
    const std::uint32_t offset = power + (22U << 23U);
    const std::uint32_t steps =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) + std::bit_cast<float>(offset)) -
        offset;
    const bool negative = bits - kSign <= kInfinity;
    return steps + ((power - kOne) >> 22U) + select(negative, 8, 0);
  }

  /// The first is in the low bits.
  SHUTTLE_HD static std::uint32_t narrow(float first, float second) {
    return narrow(first) | narrow(second) << 4U;
  }
};

}  // namespace shuttle::protocol
