// Reference FP8 quantisation, and LogFMT's error bounds.
#include "support/wire_formats.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "support/float_format.hpp"

namespace shuttle::test {
namespace {

constexpr float kLargestE4M3 = 448;

float power_of_two_at_least(float value) {
  if (std::isinf(value)) return value;
  const float below = std::ldexp(1.0F, std::ilogb(value));
  return below == value ? value : 2 * below;
}

/// A group's LogFMT range, as logarithms.
struct Range {
  explicit Range(std::span<const float> group) {
    const auto size = [](float value) { return std::fabs(value); };
    high = std::log2(size(std::ranges::max(group, {}, size)));
    low = std::max<double>(std::log2(size(std::ranges::min(group, {}, size))), high - 32);
    encodes = high < 0 && low < high &&
              std::ranges::none_of(group, [](float value) { return std::isnan(value); });
  }

  [[nodiscard]] float error(float value) const {
    // An implementation may use approximate logarithms.
    constexpr double kImprecision = 2e-5;
    const double size = std::fabs(value);
    const double half_step = std::exp2((high - low) / 510 / 2) * (1 + kImprecision);
    const bool may_vanish = size < std::exp2(low) * (1 - kImprecision);
    return static_cast<float>(may_vanish ? size : size * (half_step - 1));
  }

  double high;
  double low;
  bool encodes;
};

}  // namespace

std::uint8_t encode_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  // E4M3 uses its last exponent for numbers. With one more bit of exponent, whose bias is 8 larger,
  // an IEEE format has the same codes.
  const float size = std::min(std::fabs(value), kLargestE4M3);
  return FloatFormat{5, 3}.encode(std::ldexp(size, -8)) | (std::signbit(value) ? 0x80U : 0);
}

int scale_words(int hidden, Quantization quantization) {
  if (quantization == Quantization::kNone) return 0;
  return quantization == Quantization::kUe8m0 ? (hidden / kGroup + 3) / 4 : hidden / kGroup;
}

QuantizedRow quantize(const std::vector<float>& row, Quantization quantization) {
  const int hidden = static_cast<int>(row.size());
  QuantizedRow result{{}, std::vector<std::uint32_t>(scale_words(hidden, quantization))};
  for (int group = 0; group < hidden / kGroup; ++group) {
    const auto values = row_of(row, group, kGroup);
    float largest = 1e-4F;
    for (const float value : values) largest = std::fmax(largest, std::fabs(value));
    float scale = largest * (1 / kLargestE4M3);
    float multiplier = kLargestE4M3 / largest;
    if (quantization != Quantization::kPlain) {
      scale = power_of_two_at_least(scale);
      multiplier = 1 / scale;
    }
    for (const float value : values) {
      result.values.push_back(std::byte{encode_e4m3(value * multiplier)});
    }
    const auto bits = std::bit_cast<std::uint32_t>(scale);
    if (quantization == Quantization::kUe8m0) {
      result.scales[group / 4] |= bits >> 23U << (group % 4 * 8);
    } else {
      result.scales[group] = bits;
    }
  }
  return result;
}

int logfmt_block(int hidden) { return hidden % 1024 == 0 ? 1024 : 512; }

std::vector<float> logfmt_errors(const std::vector<float>& row) {
  const int hidden = static_cast<int>(row.size());
  const int block = logfmt_block(hidden);
  std::vector<float> errors(hidden);
  for (int start = 0; start + block <= hidden; start += block) {
    std::vector<Range> ranges;
    for (int i = start; i < start + block; i += kGroup) {
      ranges.emplace_back(std::span(row).subspan(i, kGroup));
    }
    if (!std::ranges::all_of(ranges, &Range::encodes)) continue;
    for (int i = 0; i < block; ++i) errors[start + i] = ranges[i / kGroup].error(row[start + i]);
  }
  return errors;
}

}  // namespace shuttle::test
