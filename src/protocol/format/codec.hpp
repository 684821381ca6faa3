// A *codec* is the arithmetic of a format in which a *group* of consecutive channels shares a
// scale. Both back ends run the same codec, and so give the same bits.
#pragma once

#include <concepts>

#include "protocol/base/platform.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol {

template <typename Stored>
struct Scale {
  Stored stored;     // What travels.
  float multiplier;  // By which each value of the group is multiplied, and then rounded.
};

/// Each format's file specialises this.
template <Quantization kFormat>
struct CodecOf;

template <typename T>
concept Codec = requires(float largest, float global_scale) {
  { T::kId } -> std::convertible_to<Quantization>;
  { T::kGroup } -> std::convertible_to<int>;  // A power of two, from 16 to 128.
  // Whether a NaN in a group makes its largest magnitude NaN. Otherwise it is passed over.
  { T::kSeesNan } -> std::convertible_to<bool>;
  T::Element::narrow(largest, largest);
  { T::scale(largest, global_scale) } -> std::same_as<Scale<typename T::Stored>>;
};

template <Codec C>
SHUTTLE_HD constexpr int value_bytes(int channels) {
  return channels / (8 / C::Element::kBits);
}

template <Codec C>
SHUTTLE_HD constexpr int scale_bytes(int channels) {
  return channels / C::kGroup * static_cast<int>(sizeof(typename C::Stored));
}

}  // namespace shuttle::protocol
