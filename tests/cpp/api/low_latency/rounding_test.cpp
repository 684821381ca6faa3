// The arithmetic of the low-latency calls, on values chosen to tell one rounding from another.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "support/low_latency_calls.hpp"
#include "support/values.hpp"
#include "support/wire_formats.hpp"

namespace shuttle::test {
namespace {

using Codes = std::vector<std::uint16_t>;

constexpr int kCodes = 1 << 16;
constexpr FloatFormat kBrain{8, 7};
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST(E4M3, AgreesWithKnownValues) {
  const std::vector<std::pair<float, int>> known{
      {-0.0F, 0x80}, {0x1p-10F, 0x00}, {0x1p-9F, 0x01}, {0x3p-10F, 0x02},  {0x1p-6F, 0x08},
      {1, 0x38},     {1.0625F, 0x38},  {1.1875F, 0x3a}, {256, 0x78},       {448, 0x7e},
      {480, 0x7e},   {-1e9F, 0xfe},    {kNaN, 0x7f},    {-kInfinity, 0xfe}};
  for (const auto& [value, code] : known) EXPECT_EQ(encode_e4m3(value), code) << value;
}

TEST(E2M1, AgreesWithKnownValues) {
  const std::vector<std::pair<float, int>> known{
      {-0.0F, 8}, {0.25F, 0}, {0.26F, 1}, {0.75F, 2}, {1.25F, 2}, {-1.5F, 11},      {1.75F, 4},
      {2.5F, 4},  {3, 5},     {3.5F, 6},  {5, 6},     {5.01F, 7}, {-kInfinity, 15}, {-kNaN, 7}};
  for (const auto& [value, code] : known) EXPECT_EQ(encode_e2m1(value), code) << value;
}

/// One rank sends itself whole groups of bfloat16 codes in a format. With kPlain they also come
/// back in it.
LowLatencyCase case_of(Codes codes, Quantization format, std::optional<float> global_scale = {}) {
  constexpr int kHidden = 4096;
  const int tokens = static_cast<int>(codes.size() + kHidden - 1) / kHidden;
  codes.resize(tokens * kHidden);
  const bool back = format == Quantization::kPlain;
  LowLatencyCase reference({.tokens = {tokens}, .experts = 1, .topk = 1, .none_percent = 0},
                           {.hidden = kHidden, .quantization = format},
                           {.hidden = back ? kHidden : 8, .fp8 = back});
  reference.dispatch.ranks[0].x = to_bytes(codes);
  reference.dispatch.ranks[0].global_scale = global_scale;
  reference.dispatch.solve(reference.routing);
  if (back) reference.combine.ranks[0].rows = to_bytes(codes);
  reference.combine.solve(reference.routing);
  return reference;
}

void check_cases(const std::vector<LowLatencyCase>& cases) {
  const auto body = [&](Rank& rank) {
    for (std::size_t i = 0; i < cases.size(); ++i) {
      SCOPED_TRACE("case " + std::to_string(i));
      LowLatencyRound::prepare(rank, cases[i]).run_and_verify();
    }
  };
  run_ranks(1, body, options_for(cases));
}

/// With each kind of scale.
void check_quantized(const Codes& codes) {
  using enum Quantization;
  check_cases({case_of(codes, kPlain), case_of(codes, kPowerOfTwo), case_of(codes, kUe8m0),
               case_of(codes, kMxFp8)});
}

Codes every_code() {
  Codes codes(kCodes);
  std::iota(codes.begin(), codes.end(), 0);
  return codes;
}

/// For each of the `maxima`, every code that is no larger, in groups that start with that maximum.
/// The NaNs are among them.
Codes under_maxima(std::initializer_list<float> maxima, std::size_t group) {
  Codes codes;
  for (const float largest : maxima) {
    for (int code = 0; code < kCodes; ++code) {
      if (std::fabs(kBrain.decode(code)) > largest) continue;
      if (codes.size() % group == 0) codes.push_back(kBrain.encode(largest));
      codes.push_back(code);
    }
    codes.resize((codes.size() + group - 1) / group * group);
  }
  return codes;
}

TEST(Fp8, OfEveryBFloat16UnderSeveralScales) {
  // 448 gives a multiplier of 1, and so exact ties. The least lies below the scales' floor.
  const auto maxima = {448.0F, 3.015625F, 0x1p-14F, 0x1.fep127F};
  check_quantized(under_maxima(maxima, kGroup));
  check_cases({case_of(under_maxima(maxima, 32), Quantization::kMxFp8)});
}

TEST(Fp8, OfEveryBFloat16AmongAdjacentValues) { check_quantized(every_code()); }

TEST(NvFp4, OfEveryBFloat16UnderSeveralScales) {
  // With a global scale of 1: 6 gives exact ties, 6.375 a scale that is rounded down, so that
  // values saturate, 1/64 a subnormal scale, and the last a scale that saturates.
  const Codes codes = under_maxima({6, 6.375F, 0x1p-6F, 0x1.fep127F}, 16);
  std::vector<LowLatencyCase> cases;
  for (const float global_scale : {1.0F, 0.3F, 1e-36F})
    cases.push_back(case_of(codes, Quantization::kNvFp4, global_scale));
  check_cases(cases);
}

TEST(NvFp4, ScalesOfEveryBFloat16FromEveryChannel) {
  Codes codes(16 * kCodes);
  for (int code = 0; code < kCodes; ++code) codes[16 * code + (code + code / 16) % 16] = code;
  check_cases({case_of(codes, Quantization::kNvFp4, 3.0F)});
}

TEST(NvFp4, OfEveryBFloat16UnderExtremeGlobalScales) {
  std::vector<LowLatencyCase> cases;
  for (const float global_scale : {0.0F, -2.5F, 0x1p-130F, 0x1p127F, kInfinity, kNaN})
    cases.push_back(case_of(every_code(), Quantization::kNvFp4, global_scale));
  check_cases(cases);
}

TEST(Fp8, ScalesOfEveryFractionFromEveryChannel) {
  Codes codes;
  // The first range crosses the floor of the scales, and the second a power of two of them.
  for (const float start : {0x1p-14F, 256.0F}) {
    for (int step = 0; step < kGroup; ++step) {
      const std::uint32_t largest = kBrain.encode(start) + step;
      for (int channel = 0; channel < kGroup; ++channel) {
        const std::uint32_t below = 3 * ((channel + kGroup - step) % kGroup);
        codes.push_back((largest - below) | (step % 2 == 0 ? 0 : kBrain.sign()));
      }
    }
  }
  check_quantized(codes);
}

/// One token, whose slot i has `weights[i]` and a row filled with `values[i]`.
void expect_sum(Type type, const std::vector<float>& weights, const std::vector<float>& values,
                float sum) {
  constexpr int kHidden = 264;
  const FloatFormat format = FloatFormat::of(type);
  const int topk = static_cast<int>(values.size());
  LowLatencyCase reference(
      {.tokens = {1, 0}, .experts = 500, .topk = topk, .none_percent = 0, .hot_percent = 0},
      {.hidden = 8}, {.hidden = kHidden, .type = type});
  const std::vector<std::int64_t>& ids = reference.routing.ranks[0].ids;
  for (int target = 0; target < 2; ++target) {
    std::vector<float> rows;
    for (const Row& row : reference.routing.ranks[target].rows) {
      ASSERT_EQ(std::ranges::count(ids, row.expert), 1);
      rows.insert(rows.end(), kHidden, values[std::ranges::find(ids, row.expert) - ids.begin()]);
    }
    reference.combine.ranks[target].rows = encode_all(format, rows);
  }
  reference.combine.ranks[0].weights = weights;
  reference.combine.solve(reference.routing);
  ASSERT_EQ(reference.combine.ranks[0].x_out, encode_all(format, std::vector(kHidden, sum)));
  run_ranks(reference,
            [&](Rank& rank) { LowLatencyRound::prepare(rank, reference).run_and_verify(); });
}

TEST(WeightedSum, RoundsEachProductBeforeAddingIt) {
  // The products cancel once rounded. Fused, the second would leave what the first had lost.
  constexpr float kWeight = 0x1.000002p20F;
  for (const Type type : {Type::kBFloat16, Type::kFloat16, Type::kFloat32}) {
    expect_sum(type, {kWeight, kWeight}, {1.25F, -1.25F}, 0);
  }
}

TEST(WeightedSum, AddsInSlotOrderAndRoundsOnce) {
  expect_sum(Type::kBFloat16, {1, 1, 1, 1}, {0x1p30F, 1, -0x1p30F, 2}, 2);
  expect_sum(Type::kBFloat16, {1, 1, 1}, {256, 1, 1}, 258);
}

TEST(WeightedSum, StartsFromPositiveZero) { expect_sum(Type::kFloat32, {1}, {-0.0F}, 0); }

TEST(WeightedSum, IgnoresTheWeightBesideMinusOne) {
  LowLatencyCase reference({.tokens = {9, 9}, .topk = 4, .none_percent = 50});
  for (RankLowLatencyCombine& rank : reference.combine.ranks) {
    for (std::size_t i = 0; i < rank.ids.size(); ++i) {
      if (rank.ids[i] < 0) rank.weights[i] = kNaN;
    }
  }
  run_ranks(reference,
            [&](Rank& rank) { LowLatencyRound::prepare(rank, reference).run_and_verify(); });
}

/// All of rank 0's tokens go to one expert on rank 1, and come back by LogFMT.
LowLatencyCase logfmt_case() {
  return LowLatencyCase({.tokens = {16, 0}, .topk = 1, .none_percent = 0, .hot_percent = 100}, {},
                        {.hidden = 1024, .logfmt = true});
}

TEST(LogFmt, IsReallyUsed) {
  const LowLatencyCase reference = logfmt_case();
  run_ranks(reference, [&](Rank& rank) {
    const auto round = LowLatencyRound::prepare(rank, reference);
    round.run_and_verify();
    if (rank.index() == 1) return;
    EXPECT_FALSE(round.combine.result() == reference.combine.ranks[0].x_out);
  });
}

TEST(LogFmt, NeitherHidesNorSpreadsNaNOrInfinity) {
  LowLatencyCase reference = logfmt_case();
  std::vector<float> rows = decode_all(kBrain, reference.combine.ranks[1].rows);
  for (int token = 0; token < 12; ++token) {
    rows[token * 1024 + token * 85] = std::array{kNaN, kInfinity, -kInfinity}[token % 3];
  }
  reference.combine.ranks[1].rows = encode_all(kBrain, rows);
  reference.combine.solve(reference.routing);
  run_ranks(reference,
            [&](Rank& rank) { LowLatencyRound::prepare(rank, reference).run_and_verify(); });
}

}  // namespace
}  // namespace shuttle::test
