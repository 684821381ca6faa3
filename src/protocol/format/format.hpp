// The table of *formats*, the ways in which bfloat16 rows can be encoded while they travel. Sizes,
// checks, messages and Python's names all come from it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/format/fp8.hpp"
#include "protocol/format/mxfp8.hpp"
#include "protocol/format/nvfp4.hpp"

namespace shuttle::protocol {

/// Scales are kept and moved as whole words of this size. A row's last is filled with zeros.
inline constexpr int kScaleWordBytes = 4;

struct Format {
  Quantization id = Quantization::kNone;
  const char* name;   // In Python.
  const char* words;  // In messages.
  bool in_dispatch = false;
  bool in_combine = false;  // The low-latency one.
  bool has_global_scale = false;
  ScaleLayout layout = ScaleLayout::kColumnMajor;  // A low-latency dispatch's, by default.

  // These come from the codec. Without one there are no groups, and the others mean nothing.
  int group = 0;
  int element_bits = 0;
  int stored_scale_bytes = 0;

  /// The hidden size must be a multiple of this.
  [[nodiscard]] constexpr int grain() const {
    return group == 0 ? 1 : max(group, 8 * kRowAlignment / element_bits);
  }
  [[nodiscard]] constexpr std::int64_t value_bytes(std::int64_t channels) const {
    return channels * element_bits / 8;
  }
  /// Without the zeros that fill the last word.
  [[nodiscard]] constexpr std::int64_t scale_bytes(std::int64_t channels) const {
    return group == 0 ? 0 : channels / group * stored_scale_bytes;
  }
  [[nodiscard]] constexpr std::int64_t scale_words(std::int64_t channels) const {
    return ceil_div<std::int64_t>(scale_bytes(channels), kScaleWordBytes);
  }
};

namespace detail {

template <Quantization kId>
constexpr Format with_sizes(Format row) {
  using C = CodecOf<kId>;
  static_assert(Codec<C> && C::kId == kId);
  row.id = kId;
  row.group = C::kGroup;
  row.element_bits = C::Element::kBits;
  row.stored_scale_bytes = sizeof(typename C::Stored);
  return row;
}

}  // namespace detail

/// In the order of the enumerators.
inline constexpr std::array kFormats{
    Format{.name = "", .words = "unquantised", .in_dispatch = true, .in_combine = true},
    detail::with_sizes<Quantization::kPlain>(
        {.name = "fp8", .words = "FP8", .in_dispatch = true, .in_combine = true}),
    detail::with_sizes<Quantization::kPowerOfTwo>(
        {.name = "fp8_power_of_two", .words = "FP8 with power-of-two scales", .in_dispatch = true}),
    detail::with_sizes<Quantization::kUe8m0>(
        {.name = "fp8_ue8m0", .words = "FP8 with UE8M0 scales", .in_dispatch = true}),
    // Its codes span a group's range, and it chooses stretch by stretch whether to encode at all.
    // So it has no codec of this kind; see `logfmt.hpp`.
    Format{.id = Quantization::kLogFmt, .name = "logfmt", .words = "LogFMT", .in_combine = true},
    detail::with_sizes<Quantization::kMxFp8>(
        {.name = "mxfp8", .words = "MXFP8", .in_dispatch = true}),
    detail::with_sizes<Quantization::kNvFp4>({.name = "nvfp4",
                                              .words = "NVFP4",
                                              .in_dispatch = true,
                                              .has_global_scale = true,
                                              .layout = ScaleLayout::kTiled}),
};
inline constexpr std::size_t kFormatCount = kFormats.size();

constexpr const Format& format_of(Quantization id) {
  return kFormats.at(static_cast<std::size_t>(id));
}

/// Calls `use` with the format's codec, if it has one.
template <typename Use, std::size_t kRow = 0>
SHUTTLE_HD void with_codec(Quantization id, const Use& use) {
  if constexpr (kRow < kFormatCount) {
    constexpr auto kId = static_cast<Quantization>(kRow);
    static_assert(kFormats[kRow].id == kId);
    if constexpr (kFormats[kRow].group > 0) {
      if (id == kId) return use(CodecOf<kId>{});
    }
    with_codec<Use, kRow + 1>(id, use);
  }
}

/// What a sender needs to encode its rows.
struct Encoding {
  Quantization format = Quantization::kNone;  // kNone if they leave as they are.
  const float* global_scale = nullptr;

  [[nodiscard]] SHUTTLE_HD float load_global_scale() const {
    return global_scale == nullptr ? 0 : *global_scale;
  }
};

}  // namespace shuttle::protocol
