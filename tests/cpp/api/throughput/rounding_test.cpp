// Combine's 16-bit conversions, for every value that the types have.
#include <gtest/gtest.h>

#include <bit>
#include <cstring>
#include <numeric>

#include "support/calls.hpp"
#include "support/float_format.hpp"

namespace shuttle::test {
namespace {

constexpr int kCodes = 1 << 16;
using Codes = std::vector<std::uint16_t>;

TEST(FloatFormat, AgreesWithKnownValues) {
  const FloatFormat half = FloatFormat::of(Type::kFloat16);
  EXPECT_EQ(half.decode(0x7bff), 65504.0F);
  EXPECT_EQ(half.decode(0x8001), -0x1p-24F);
  EXPECT_EQ(half.encode(65519.0F), 0x7bffU);
  EXPECT_EQ(half.encode(65520.0F), 0x7c00U);
  EXPECT_EQ(half.encode(0x1p-25F), 0U);
  EXPECT_EQ(half.encode(0x3p-25F), 2U);

  const FloatFormat brain = FloatFormat::of(Type::kBFloat16);
  EXPECT_EQ(brain.encode(0x1.01p0F), 0x3f80U);
  EXPECT_EQ(brain.encode(0x1.03p0F), 0x3f82U);
  for (std::uint32_t code = 0; code <= brain.infinity(); ++code) {
    ASSERT_EQ(std::bit_cast<std::uint32_t>(brain.decode(code)), code << 16U);
  }
}

/// Zeros, subnormals, values that make ties, the largest values, infinities and NaN.
std::vector<std::uint32_t> addends(const FloatFormat& format) {
  const std::uint32_t one = format.encode(1);
  const std::uint32_t minus = format.sign();
  return {0,
          minus,
          1,
          minus | (format.binade() - 1),
          format.binade(),
          one,
          minus | (one + 1),
          format.encode(0.3F),
          format.infinity() - 1,
          minus | (format.infinity() - 1),
          format.infinity(),
          minus | format.infinity(),
          format.infinity() + 1};
}

void expect_sums(const FloatFormat& format, std::uint32_t addend, const Bytes& result) {
  Codes sums(kCodes);
  std::memcpy(sums.data(), result.data(), result.size());
  const float bias = 0.0F + format.decode(addend);
  for (std::uint32_t code = 0; code < kCodes; ++code) {
    const float sum = bias + format.decode(code);
    // Which NaN comes out is not specified.
    if (std::isnan(sum) && std::isnan(format.decode(sums[code]))) continue;
    ASSERT_EQ(sums[code], format.encode(sum)) << "for codes " << addend << " + " << code;
  }
}

/// One token, whose row holds every code, and whose bias is each addend in turn.
void check_every_code(Type type) {
  const FloatFormat format = FloatFormat::of(type);
  const RoutingCase routing({.tokens = {1}, .none_percent = 0});
  Codes codes(kCodes);
  std::iota(codes.begin(), codes.end(), 0);
  run_ranks(1, [&](Rank& rank) {
    PlanCall plan(rank, routing);
    plan.run();
    const void* x = rank.store(to_bytes(codes));
    for (const std::uint32_t addend : addends(format)) {
      const void* bias = rank.store(to_bytes(Codes(kCodes, addend)));
      const Output sums(rank, "sums", kCodes * sizeof(std::uint16_t));
      rank.communicator().combine(plan.handle,
                                  {.x = x, .hidden = kCodes, .type = type, .biases = {bias}},
                                  {.x = sums.data()}, rank.launch());
      expect_sums(format, addend, sums.read());
    }
  });
}

TEST(Rounding, OfEveryBFloat16) { check_every_code(Type::kBFloat16); }
TEST(Rounding, OfEveryFloat16) { check_every_code(Type::kFloat16); }

}  // namespace
}  // namespace shuttle::test
