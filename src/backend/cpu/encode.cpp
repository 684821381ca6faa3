#include "backend/cpu/encode.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "backend/cpu/vectorised.hpp"

namespace shuttle::cpu {
namespace {

using protocol::BFloat16;

template <protocol::Codec C>
using Group = std::array<BFloat16::Stored, C::kGroup>;

/// Magnitudes keep their order as integers, where those above infinity are NaN.
template <protocol::Codec C>
[[gnu::always_inline]] inline float largest_of(const Group<C>& group) {
  std::uint32_t largest = 0;
  for (const std::uint32_t value : group) {
    const std::uint32_t size = (value & BFloat16::kMagnitude) << 16U;
    largest =
        std::max(largest, protocol::select(!C::kSeesNan && size > protocol::kInfinity, 0, size));
  }
  return std::bit_cast<float>(largest);
}

template <protocol::Codec C>
[[gnu::always_inline]] inline void encode_group(float global_scale, const std::byte* from,
                                                std::byte* values, std::byte* stored) {
  Group<C> group;
  std::memcpy(&group, from, sizeof(group));
  const auto scale = C::scale(largest_of<C>(group), global_scale);
  std::memcpy(stored, &scale.stored, sizeof(scale.stored));
  const auto scaled = [&](int i) { return BFloat16::widen(group[i]) * scale.multiplier; };
  for (int i = 0; i < protocol::value_bytes<C>(C::kGroup); ++i) {
    if constexpr (C::Element::kBits == 8) {
      values[i] = static_cast<std::byte>(C::Element::narrow(scaled(i)));
    } else {
      values[i] = static_cast<std::byte>(C::Element::narrow(scaled(2 * i), scaled(2 * i + 1)));
    }
  }
}

}  // namespace

void encode(Quantization format, float global_scale, const std::byte* from, int channels,
            std::byte* values, std::byte* scales) {
  protocol::with_codec(format, [&]<typename C>(C /*codec*/) {
    vectorised([&]() __attribute__((always_inline)) {
      for (int first = 0; first < channels; first += C::kGroup) {
        encode_group<C>(global_scale, from + first * sizeof(BFloat16::Stored),
                        values + protocol::value_bytes<C>(first),
                        scales + protocol::scale_bytes<C>(first));
      }
    });
  });
}

}  // namespace shuttle::cpu
