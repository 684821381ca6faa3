#include "backend/cpu/quantise.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "backend/cpu/vectorised.hpp"
#include "protocol/base/floats.hpp"
#include "protocol/base/limits.hpp"
#include "protocol/format/fp8.hpp"

namespace shuttle::cpu {
namespace {

using protocol::BFloat16;
using protocol::kGroupChannels;
using protocol::select;
using std::bit_cast;
using std::uint32_t;

/// Rounds to nearest even and saturates, as a GPU's conversion does.
[[gnu::always_inline]] inline std::uint8_t to_e4m3(float value) {
  constexpr uint32_t kRebias = (127U - 7U) << 23U;
  constexpr auto kMinNormal = bit_cast<uint32_t>(0x1p-6F);
  constexpr uint32_t kLargest = 0x7e;
  constexpr uint32_t kNan = 0x7f;
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t size = bits & ~protocol::kSign;
  // From 2^14 on, FP32's step is E4M3's subnormal step, so the addition does the rounding.
  const uint32_t subnormal =
      bit_cast<uint32_t>(bit_cast<float>(size) + 0x1p14F) - bit_cast<uint32_t>(0x1p14F);
  const uint32_t normal = std::min(protocol::round_off(size - kRebias, 20), kLargest);
  const uint32_t result =
      (bits & protocol::kSign) >> 24U | select(size < kMinNormal, subnormal, normal);
  return static_cast<std::uint8_t>(select(size > protocol::kInfinity, kNan, result));
}

using Group = std::array<BFloat16::Stored, kGroupChannels>;

/// Magnitudes keep their order as integers, where those above infinity are NaN.
[[gnu::always_inline]] inline float largest_of(const Group& group) {
  uint32_t largest = 0;
  for (const uint32_t value : group) {
    const uint32_t size = (value & BFloat16::kMagnitude) << 16U;
    largest = std::max(largest, select(size > protocol::kInfinity, 0, size));
  }
  return bit_cast<float>(largest);
}

}  // namespace

void quantise(const std::byte* from, int groups, bool power_of_two, std::uint8_t* values,
              float* scales) {
  vectorised([&]() __attribute__((always_inline)) {
    for (std::ptrdiff_t g = 0; g < groups; ++g) {
      Group group;
      std::memcpy(&group, from + g * sizeof(Group), sizeof(Group));
      const auto scale = protocol::scale_for(largest_of(group), power_of_two);
      scales[g] = scale.stored;
      std::uint8_t* to = values + g * kGroupChannels;
      for (int i = 0; i < kGroupChannels; ++i) {
        to[i] = to_e4m3(BFloat16::widen(group[i]) * scale.multiplier);
      }
    }
  });
}

void quantise_piece(Quantization kind, const std::byte* from, int channels, std::byte* values,
                    std::byte* scales) {
  std::array<float, protocol::kPieceBytes / kGroupChannels> found{};
  const int groups = channels / kGroupChannels;
  quantise(from, groups, kind != Quantization::kPlain, reinterpret_cast<std::uint8_t*>(values),
           found.data());
  for (int g = 0; g < groups; ++g) protocol::store_scale(kind, scales, g, found[g]);
}

}  // namespace shuttle::cpu
