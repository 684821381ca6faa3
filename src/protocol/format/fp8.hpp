// The FP8 scale of a group of channels. Both back ends use this, so they give the same bits.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "protocol/base/vector_access.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol {

inline constexpr int kGroupChannels = 128;

struct Scale {
  float stored;
  float multiplier;
};

/// The biased exponent of a positive number.
SHUTTLE_HD std::uint32_t exponent_of(std::uint32_t bits) { return bits >> 23U; }

/// `largest` is the group's largest magnitude that is not NaN.
SHUTTLE_HD Scale scale_for(float largest, bool power_of_two) {
  constexpr float kLargestE4M3 = 448;
  const float bound = max(1e-4F, largest);
  const float scale = bound * (1 / kLargestE4M3);
  if (!power_of_two) return {scale, kLargestE4M3 / bound};
  const std::uint32_t exponent = exponent_of(std::bit_cast<std::uint32_t>(scale) + 0x7f'ffff);
  const std::uint32_t inverse = exponent < 255 ? 254 - exponent : 0;  // 1 / infinity is zero.
  return {std::bit_cast<float>(exponent << 23U), std::bit_cast<float>(inverse << 23U)};
}

/// The bytes of a row's scales, which are whole 32-bit words.
SHUTTLE_HD constexpr std::int64_t scale_bytes_of(Quantization kind, std::int64_t channels) {
  const auto groups = ceil_div<std::int64_t>(channels, kGroupChannels);
  return kind == Quantization::kUe8m0 ? round_up<std::int64_t>(groups, 4) : 4 * groups;
}

SHUTTLE_HD void store_scale(Quantization kind, std::byte* scales, int group, float scale) {
  if (kind == Quantization::kUe8m0) {
    scales[group] = static_cast<std::byte>(exponent_of(std::bit_cast<std::uint32_t>(scale)));
  } else {
    store_whole(scales + std::ptrdiff_t{4} * group, scale);
  }
}

}  // namespace shuttle::protocol
