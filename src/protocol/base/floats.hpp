// Floating-point numbers as bits. Nothing here branches, so that a CPU's loops become vector code.
#pragma once

#include <bit>
#include <cstdint>

#include "protocol/base/platform.hpp"

namespace shuttle::protocol {

inline constexpr std::uint32_t kSign = 0x8000'0000;
inline constexpr std::uint32_t kInfinity = 0x7f80'0000;

/// As `condition ? a : b`, which a compiler will not vectorise around floating-point work.
SHUTTLE_HD constexpr std::uint32_t select(bool condition, std::uint32_t a, std::uint32_t b) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
  return (a & mask) | (b & ~mask);
}

/// Drops the low `bits` bits, rounding to nearest even.
SHUTTLE_HD constexpr std::uint32_t round_off(std::uint32_t value, unsigned bits) {
  return (value + (1U << (bits - 1)) - 1 + (value >> bits & 1U)) >> bits;
}

/// Rounds the product and then the sum, as plain PyTorch does. The build forbids a CPU's compiler
/// to fuse them.
SHUTTLE_HD float add_product(float total, float value, float weight) {
#ifdef __CUDA_ARCH__
  return __fadd_rn(total, __fmul_rn(value, weight));
#else
  return total + value * weight;
#endif
}

struct BFloat16 {
  using Stored = std::uint16_t;
  static constexpr Stored kMagnitude = 0x7fff;

  SHUTTLE_HD static float widen(Stored value) {
    return std::bit_cast<float>(std::uint32_t{value} << 16U);
  }
  SHUTTLE_HD static Stored narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return static_cast<Stored>(select((bits & ~kSign) > kInfinity, 0x7fff, round_off(bits, 16)));
  }
  /// The first is in the low bits. A GPU converts both with one instruction.
  SHUTTLE_HD static std::uint32_t narrow(float first, float second) {
#ifdef __CUDA_ARCH__
    std::uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
#else
    return narrow(first) | std::uint32_t{narrow(second)} << 16U;
#endif
  }
};

}  // namespace shuttle::protocol
