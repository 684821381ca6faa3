// The FP8 scale of a group of channels. Both back ends use this, so they give the same bits.
#pragma once

#include <bit>
#include <cstdint>

#include "protocol/base/platform.hpp"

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

}  // namespace shuttle::protocol
