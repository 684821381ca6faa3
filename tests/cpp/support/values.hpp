// Rows of numbers for the references: drawing them, and summing them as combine must.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "support/bytes.hpp"
#include "support/float_format.hpp"
#include "support/random.hpp"

namespace shuttle::test {

Bytes random_bytes(Random& random, std::int64_t count);
/// Weights with full fractions, so that the order of a sum shows in its result.
std::vector<float> random_weights(Random& random, std::int64_t count);
/// Values of either sign from 1/256 to 256, whose sums need rounding but never overflow.
Bytes random_values(Random& random, const FloatFormat& format, std::int64_t count);
Quantization random_quantization(Random& random);  // Of a dispatch.
/// Bfloat16. Each group has a magnitude of its own, so that a scale in the wrong place shows.
Bytes random_groups(Random& random, std::int64_t count, Quantization quantization);
/// With it, a few of those groups have an NVFP4 scale that is zero, and a few one that saturates.
float random_global_scale(Random& random);
/// Of either sign, and never zero.
Bytes random_integers(Random& random, const FloatFormat& format, std::int64_t count, int largest);

std::vector<float> decode_all(const FloatFormat& format, std::span<const std::byte> array);
Bytes encode_all(const FloatFormat& format, const std::vector<float>& values);

/// A row's sum in FP32, from +0. A product is rounded before it is added.
class Sum {
 public:
  Sum(Type type, int hidden) : format_(FloatFormat::of(type)), totals_(hidden) {}

  void add(const Bytes& array, std::int64_t row, float weight = 1);
  void add(const std::vector<float>& values, float weight);
  [[nodiscard]] const std::vector<float>& totals() const { return totals_; }
  [[nodiscard]] Bytes rounded() const { return encode_all(format_, totals_); }

 private:
  FloatFormat format_;
  std::vector<float> totals_;
};

}  // namespace shuttle::test
