// Draws rows and weights, and sums them in FP32.
#include "support/values.hpp"

#include <cmath>
#include <cstring>

#include "support/wire_formats.hpp"

namespace shuttle::test {

using std::int64_t;

Bytes random_bytes(Random& random, int64_t count) {
  std::vector<std::uint64_t> words(count / 8 + 1);
  for (auto& word : words) word = random.bits();
  Bytes bytes = to_bytes(words);
  bytes.resize(count);
  return bytes;
}

std::vector<float> random_weights(Random& random, int64_t count) {
  std::vector<float> weights(count);
  for (float& weight : weights) weight = static_cast<float>(random.between(1, 999'999)) / 1e6F;
  return weights;
}

Bytes random_values(Random& random, const FloatFormat& format, int64_t count) {
  Bytes values(count * format.bytes());
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = static_cast<std::uint32_t>(random.bits());
    const std::uint32_t code = (format.bias() - 8) * format.binade() +
                               (bits & (format.sign() | (16 * format.binade() - 1)));
    std::memcpy(&values[i * format.bytes()], &code, format.bytes());
  }
  return values;
}

Quantization random_quantization(Random& random) {
  using enum Quantization;
  return random.pick({kPlain, kPowerOfTwo, kUe8m0, kMxFp8, kNvFp4});
}

Bytes random_groups(Random& random, int64_t count, Quantization quantization) {
  const FloatFormat format = FloatFormat::of(Type::kBFloat16);
  const int group = group_of(quantization);
  const int least = quantization == Quantization::kNvFp4 ? 0 : -26;  // Its scales span less.
  std::vector<float> values = decode_all(format, random_values(random, format, count));
  for (int64_t start = 0; start < count; start += group) {
    const float factor = random.percent(3) ? 0 : std::ldexp(1.0F, random.between(least, 20));
    for (float& value : std::span(values).subspan(start, group)) value *= factor;
  }
  return encode_all(format, values);
}

float random_global_scale(Random& random) {
  return static_cast<float>(random.between(10'000, 40'000)) / 1e9F;
}

Bytes random_integers(Random& random, const FloatFormat& format, int64_t count, int largest) {
  std::vector<float> values(count);
  for (float& value : values) {
    const int drawn = random.between(-largest, largest - 1);
    value = static_cast<float>(drawn < 0 ? drawn : drawn + 1);
  }
  return encode_all(format, values);
}

std::vector<float> decode_all(const FloatFormat& format, std::span<const std::byte> array) {
  std::vector<float> values(array.size() / format.bytes());
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::uint32_t code = 0;
    std::memcpy(&code, &array[i * format.bytes()], format.bytes());
    values[i] = format.decode(code);
  }
  return values;
}

Bytes encode_all(const FloatFormat& format, const std::vector<float>& values) {
  Bytes array(values.size() * format.bytes());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint32_t code = format.encode(values[i]);
    std::memcpy(&array[i * format.bytes()], &code, format.bytes());
  }
  return array;
}

void Sum::add(const Bytes& array, int64_t row, float weight) {
  add(decode_all(format_, row_of(array, row, std::ssize(totals_) * format_.bytes())), weight);
}

void Sum::add(const std::vector<float>& values, float weight) {
  for (std::size_t i = 0; i < values.size(); ++i) totals_[i] += weight * values[i];
}

}  // namespace shuttle::test
