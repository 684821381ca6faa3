// A combine's weighted sum of rows that came in FP8. A slot holds a row's values, and then its
// scales.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "protocol/format/fp8.hpp"
#include "protocol/low_latency/mover.hpp"

namespace shuttle::protocol::low_latency {

using CombineCodec = CodecOf<Quantization::kPlain>;
static_assert(std::ranges::none_of(kFormats,
                                   [](const Format& format) {
                                     return format.in_combine && format.group > 0 &&
                                            format.id != CombineCodec::kId;
                                   }),
              "a combine encodes and sums no other format with scales");

namespace detail {

inline constexpr int kFp8Channels = kVectorBytes;  // That a thread sums at a time.
inline constexpr int kFp8Terms = 8;
static_assert(kMaxTopK % kFp8Terms == 0);

/// Adds the channels of several rows, whose loads are in flight together. An absent one adds zero.
template <Variant V>
SHUTTLE_HD void add_fp8_rows(std::array<float, kFp8Channels>& totals, const Summand<V>* list,
                             const std::byte* values, const std::byte* scales) {
  struct Term {
    std::array<std::uint32_t, kFp8Channels / 4> codes;
    float scale;
    float weight;
  };
  std::array<Term, kFp8Terms> terms{};
  SHUTTLE_UNROLL
  for (int k = 0; k < kFp8Terms; ++k) {
    const auto summand = load_whole<Summand<V>>(list + k);
    if (!summand.present()) continue;
    terms[k] = {load_once<decltype(Term::codes)>(values + summand.offset),
                load_whole<float>(scales + summand.offset), summand.weight};
  }
  SHUTTLE_UNROLL
  for (const Term& term : terms) {
    SHUTTLE_UNROLL
    for (int i = 0; i < kFp8Channels; i += 2) {
      const auto pair = E4M3::widen(term.codes[i / 4] >> (i % 4 * 8));
      totals[i] = add_product(totals[i], pair[0] * term.scale, term.weight);
      totals[i + 1] = add_product(totals[i + 1], pair[1] * term.scale, term.weight);
    }
  }
}

}  // namespace detail

/// A mover's `weighted_sum`, for such slots. The vectors of `summands` are those of the result.
template <ThreadSet C, Variant V>
SHUTTLE_HD void fp8_weighted_sum(const C& threads, int hidden, const Summands<V>& summands,
                                 std::byte* to) {
  constexpr int kValues = detail::kFp8Channels / 2;  // In a vector of the result.
  for (const int pair : strided(threads, (summands.last_vector - summands.first_vector) / 2)) {
    const int vector = summands.first_vector + 2 * pair;
    const int channel = vector * kValues;
    const std::byte* values = summands.slots + summands.packet_layout(channel);
    const std::byte* scales =
        summands.slots + summands.packet_layout(hidden + scale_bytes<CombineCodec>(channel));
    std::array<float, detail::kFp8Channels> totals{};
    for (const int first : Stride<int>{0, summands.count, detail::kFp8Terms})
      detail::add_fp8_rows(totals, summands.list + first, values, scales);

    std::array<std::array<std::uint32_t, kValues / 2>, 2> rounded{};
    SHUTTLE_UNROLL
    for (int i = 0; i < kValues; ++i)
      rounded[i / 4][i % 4] = BFloat16::narrow(totals[2 * i], totals[2 * i + 1]);
    store_vector(to, vector, std::bit_cast<Vector>(rounded[0]));
    store_vector(to, vector + 1, std::bit_cast<Vector>(rounded[1]));
  }
}

}  // namespace shuttle::protocol::low_latency
