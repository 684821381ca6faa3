// Reference quantisation, and LogFMT's error bounds.
#include "support/wire_formats.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

namespace shuttle::test {
namespace {

constexpr float kLargestE4M3 = 448;
constexpr std::uint8_t kE4M3NaN = 0x7f;
constexpr unsigned kE4M3Sign = 0x80;

// The magnitude of each code that is a number.
constexpr std::array<double, 8> kE2M1Sizes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
constexpr auto kE4M3Sizes = [] {
  std::array<double, kE4M3NaN> sizes{};
  for (int code = 0; code < kE4M3NaN; ++code) {
    const int exponent = code / 8;
    sizes[code] = (exponent == 0 ? 2 * code : (8 + code % 8) << exponent) / 1024.0;
  }
  return sizes;
}();

/// The index of the size that is nearest to the magnitude of `value`; of two, the even one.
unsigned nearest(std::span<const double> sizes, double value) {
  const double size = std::min(std::fabs(value), sizes.back());
  const unsigned above = std::lower_bound(sizes.begin() + 1, sizes.end(), size) - sizes.begin();
  const double middle = (sizes[above - 1] + sizes[above]) / 2;
  return size > middle || (size == middle && above % 2 == 0) ? above : above - 1;
}

float decode_e4m3(std::uint8_t code) {
  if (code % kE4M3Sign == kE4M3NaN) return std::numeric_limits<float>::quiet_NaN();
  const auto size = static_cast<float>(kE4M3Sizes[code % kE4M3Sign]);
  return code < kE4M3Sign ? size : -size;
}

float power_of_two_at_least(float value) {
  if (std::isinf(value)) return value;
  const float below = std::ldexp(1.0F, std::ilogb(value));
  return below == value ? value : 2 * below;
}

/// These two append a group's codes to `values`, and return the bits of its scale.
std::uint32_t add_fp8_group(std::span<const float> group, Quantization quantization,
                            Bytes& values) {
  float largest = 1e-4F;
  for (const float value : group) largest = std::fmax(largest, std::fabs(value));
  float scale = largest * (1 / kLargestE4M3);
  float multiplier = kLargestE4M3 / largest;
  if (quantization != Quantization::kPlain) {
    scale = power_of_two_at_least(scale);
    multiplier = 1 / scale;
  }
  for (const float value : group) values.push_back(std::byte{encode_e4m3(value * multiplier)});
  return std::bit_cast<std::uint32_t>(scale) >> (has_byte_scales(quantization) ? 23U : 0U);
}

std::uint32_t add_nvfp4_group(std::span<const float> group, float global_scale, Bytes& values) {
  float largest = 0;
  for (const float value : group) largest = std::fmax(largest, std::fabs(value));
  const bool finite = std::ranges::all_of(group, [](float value) { return std::isfinite(value); });
  const std::uint8_t code = finite ? encode_e4m3(global_scale * largest / 6) : kE4M3NaN;
  const float scale = decode_e4m3(code);
  const float multiplier = scale == 0 ? 0 : global_scale / scale;
  for (std::size_t i = 0; i < group.size(); i += 2) {
    values.push_back(std::byte{encode_e2m1(group[i] * multiplier)} |
                     std::byte{encode_e2m1(group[i + 1] * multiplier)} << 4U);
  }
  return code;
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
  if (std::isnan(value)) return kE4M3NaN;
  return nearest(kE4M3Sizes, value) | (std::signbit(value) ? kE4M3Sign : 0);
}

std::uint8_t encode_e2m1(float value) {
  if (std::isnan(value)) return 7;
  return nearest(kE2M1Sizes, value) | (std::signbit(value) ? 8U : 0);
}

int group_of(Quantization quantization) {
  if (quantization == Quantization::kNvFp4) return 16;
  return quantization == Quantization::kMxFp8 ? 32 : kGroup;
}

int hidden_multiple(Quantization quantization) { return std::max(group_of(quantization), 32); }

bool has_byte_scales(Quantization quantization) {
  return quantization == Quantization::kUe8m0 || group_of(quantization) != kGroup;
}

int value_bytes(int hidden, Quantization quantization) {
  return quantization == Quantization::kNvFp4 ? hidden / 2 : hidden;
}

int scale_words(int hidden, Quantization quantization) {
  if (quantization == Quantization::kNone) return 0;
  const int groups = hidden / group_of(quantization);
  return has_byte_scales(quantization) ? (groups + 3) / 4 : groups;
}

QuantizedRow quantize(const std::vector<float>& row, Quantization quantization,
                      float global_scale) {
  const int hidden = static_cast<int>(row.size());
  const int channels = group_of(quantization);
  const int per_word = has_byte_scales(quantization) ? 4 : 1;
  QuantizedRow result{{}, std::vector<std::uint32_t>(scale_words(hidden, quantization))};
  for (int i = 0; i < hidden / channels; ++i) {
    const auto group = row_of(row, i, channels);
    const std::uint32_t scale = quantization == Quantization::kNvFp4
                                    ? add_nvfp4_group(group, global_scale, result.values)
                                    : add_fp8_group(group, quantization, result.values);
    result.scales[i / per_word] |= scale << (i % per_word * 8);
  }
  return result;
}

std::vector<float> through_fp8(const std::vector<float>& row) {
  const QuantizedRow sent = quantize(row, Quantization::kPlain, 1);
  std::vector<float> values(row.size());
  for (std::size_t i = 0; i < row.size(); ++i) {
    values[i] = decode_e4m3(std::to_integer<std::uint8_t>(sent.values[i])) *
                std::bit_cast<float>(sent.scales[i / kGroup]);
  }
  return values;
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
