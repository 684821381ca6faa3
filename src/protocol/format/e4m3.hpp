// E4M3, the 8-bit float with no infinity. Conversions round to nearest even and saturate.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "protocol/base/floats.hpp"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace shuttle::protocol {

struct E4M3 {
  static constexpr int kBits = 8;
  static constexpr float kLargest = 448;
  static constexpr std::uint32_t kNan = 0x7f;

  SHUTTLE_HD static std::uint32_t narrow(float value) {
#ifdef __CUDA_ARCH__
    return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
#else
    constexpr auto kMinNormal = std::bit_cast<std::uint32_t>(0x1p-6F);
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t size = bits & ~kSign;
    // From 2^14 on, FP32's step is E4M3's subnormal step, so the addition does the rounding.
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) + 0x1p14F) -
        std::bit_cast<std::uint32_t>(0x1p14F);
    const std::uint32_t normal = min(round_off(size - kRebias, 20), kNan - 1);
    const std::uint32_t code = (bits & kSign) >> 24U | select(size < kMinNormal, subnormal, normal);
    return select(size > kInfinity, kNan, code);
#endif
  }

  /// The first is in the low bits. A GPU converts both with one instruction.
  SHUTTLE_HD static std::uint32_t narrow(float first, float second) {
#ifdef __CUDA_ARCH__
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
#else
    return narrow(first) | narrow(second) << 8U;
#endif
  }

  /// The values of the two lowest bytes.
  SHUTTLE_HD static std::array<float, 2> widen(std::uint32_t codes) {
#ifdef __CUDA_ARCH__
    const float2 pair =
        __half22float2(__nv_cvt_fp8x2_to_halfraw2(static_cast<std::uint16_t>(codes), __NV_E4M3));
    return {pair.x, pair.y};
#else
    const auto one = [](std::uint32_t code) {
      const std::uint32_t size = code & kNan;
      const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(size) * 0x1p-9F);
      const std::uint32_t finite = select(size < 8, subnormal, (size << 20U) + kRebias);
      return std::bit_cast<float>(select(size == kNan, ~kSign, finite | (code << 24U & kSign)));
    };
    return {one(codes), one(codes >> 8U)};
#endif
  }

 private:
  static constexpr std::uint32_t kRebias = (127U - 7U) << 23U;
};

}  // namespace shuttle::protocol
