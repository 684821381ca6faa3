// FP8: E4M3 values with a scale for each 128 channels, by one of three rules.
#pragma once

#include <bit>
#include <cstdint>

#include "protocol/format/codec.hpp"
#include "protocol/format/e4m3.hpp"

namespace shuttle::protocol {

struct Fp8Groups {
  using Element = E4M3;
  static constexpr int kGroup = 128;
  static constexpr bool kSeesNan = false;
};

/// The scale takes the group's largest magnitude to E4M3's largest.
template <>
struct CodecOf<Quantization::kPlain> : Fp8Groups {
  static constexpr Quantization kId = Quantization::kPlain;
  using Stored = float;

  SHUTTLE_HD static Scale<Stored> scale(float largest, float /*global_scale*/) {
    const float bound = max(1e-4F, largest);
    return {bound * (1 / E4M3::kLargest), E4M3::kLargest / bound};
  }
};

/// That, rounded up to a power of two, and stored as its biased exponent.
template <>
struct CodecOf<Quantization::kUe8m0> : Fp8Groups {
  static constexpr Quantization kId = Quantization::kUe8m0;
  using Stored = std::uint8_t;

  SHUTTLE_HD static Scale<Stored> scale(float largest, float global_scale) {
    const float plain = CodecOf<Quantization::kPlain>::scale(largest, global_scale).stored;
    const std::uint32_t exponent = (std::bit_cast<std::uint32_t>(plain) + 0x7f'ffff) >> 23U;
    const std::uint32_t inverse = exponent < 255 ? 254 - exponent : 0;  // 1 / infinity is zero.
    return {static_cast<Stored>(exponent), std::bit_cast<float>(inverse << 23U)};
  }
};

/// The same power of two, stored as a float.
template <>
struct CodecOf<Quantization::kPowerOfTwo> : Fp8Groups {
  static constexpr Quantization kId = Quantization::kPowerOfTwo;
  using Stored = float;

  SHUTTLE_HD static Scale<Stored> scale(float largest, float global_scale) {
    const auto [exponent, multiplier] = CodecOf<Quantization::kUe8m0>::scale(largest, global_scale);
    return {std::bit_cast<float>(std::uint32_t{exponent} << 23U), multiplier};
  }
};

}  // namespace shuttle::protocol
