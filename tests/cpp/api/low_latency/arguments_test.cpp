// Low-latency calls that a rank refuses by itself, and the memory that the others need.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <tuple>
#include <type_traits>

#include "support/low_latency_calls.hpp"

namespace shuttle::test {
namespace {

struct Mistake {
  std::string phrase;
  void (*make)(LowLatencyRound&);
};

ExpectedError refused(const Rank& rank, const std::string& phrase) {
  return {ErrorCode::kInvalidArgument, rank.index(), {phrase}};
}

/// Every rank makes each mistake, which leaves the communicator usable. They take turns, so an
/// error that waited for a peer would be a timeout instead.
void expect_refused(void (*call)(const LowLatencyRound&), const std::vector<Mistake>& mistakes) {
  const LowLatencyCase reference({.tokens = {5, 5}}, {.quantization = Quantization::kPlain},
                                 {.id_type = Type::kInt64});
  run_ranks(reference, [&](Rank& rank) {
    const auto sound = LowLatencyRound::prepare(rank, reference);
    sound.run_and_verify();
    for (const int turn : {0, 1}) {
      rank.barrier();
      if (turn != rank.index()) continue;
      for (const Mistake& mistake : mistakes) {
        LowLatencyRound round = sound;
        mistake.make(round);
        expect_error(refused(rank, mistake.phrase), [&] { call(round); });
      }
    }
    sound.verify();  // A refused call writes nothing.
    LowLatencyRound::prepare(rank, reference).run_and_verify();
  });
}

void dispatch(const LowLatencyRound& round) { round.dispatch.run(); }
void combine(const LowLatencyRound& round) { round.combine.run(round.dispatch.handle); }

template <typename T>
void misalign(T*& data) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  data = static_cast<Byte*>(data) + 4;
}

TEST(LowLatencyArguments, OfAHandle) {
  for (const auto call : {dispatch, combine}) {
    expect_refused(
        call,
        {{"memory is null", [](auto& round) { round.dispatch.handle.memory = nullptr; }},
         {"tokens is -1", [](auto& round) { round.dispatch.handle.tokens = -1; }},
         {"6 tokens exceed the agreed 5", [](auto& round) { round.dispatch.handle.tokens = 6; }},
         {"4294967301 tokens", [](auto& round) { round.dispatch.handle.tokens += 1LL << 32; }},
         {"max_tokens is 0", [](auto& round) { round.dispatch.handle.max_tokens = 0; }},
         {"max_tokens is 32769",
          [](auto& round) { round.dispatch.handle.max_tokens = kMaxLowLatencyTokens + 1; }},
         {"staging", [](auto& round) { round.dispatch.handle.max_tokens = kMaxLowLatencyTokens; }},
         {"experts is 0", [](auto& round) { round.dispatch.handle.experts = 0; }},
         {"experts is 4097", [](auto& round) { round.dispatch.handle.experts = kMaxExperts + 1; }},
         {"top-k is 0", [](auto& round) { round.dispatch.handle.topk = 0; }},
         {"top-k is 33", [](auto& round) { round.dispatch.handle.topk = kMaxTopK + 1; }}});
  }
}

TEST(LowLatencyArguments, OfADispatch) {
  expect_refused(
      dispatch,
      {{"hidden size is 0", [](auto& round) { round.dispatch.input.hidden = 0; }},
       {"multiple of 128", [](auto& round) { round.dispatch.input.hidden = 64; }},
       {"hidden size is 4611686018427387904",
        [](auto& round) { round.dispatch.input.hidden = 1LL << 62; }},
       {"staging", [](auto& round) { round.dispatch.input.hidden = kMaxLowLatencyHidden; }},
       {"float16", [](auto& round) { round.dispatch.input.type = Type::kFloat16; }},
       {"x is null", [](auto& round) { round.dispatch.input.x = nullptr; }},
       {"align it to 16", [](auto& round) { misalign(round.dispatch.input.x); }},
       {"ids is null", [](auto& round) { round.dispatch.input.ids.data = nullptr; }},
       {"ids are float32", [](auto& round) { round.dispatch.input.ids.type = Type::kFloat32; }},
       {"top-k is 1 but", [](auto& round) { round.dispatch.input.ids.topk = 1; }},
       {"output is null", [](auto& round) { round.dispatch.output.x = nullptr; }},
       {"align it to 16", [](auto& round) { misalign(round.dispatch.output.x); }},
       {"scales is null", [](auto& round) { round.dispatch.output.scales = nullptr; }},
       {"counts is null", [](auto& round) { round.dispatch.output.counts = nullptr; }}});
}

TEST(LowLatencyArguments, OfADispatchsFormat) {
  using enum Quantization;
  static constexpr float kUnread = 1;
  expect_refused(
      dispatch,
      {{"cannot send LogFMT", [](auto& round) { round.dispatch.input.quantization = kLogFmt; }},
       {"needs a global scale", [](auto& round) { round.dispatch.input.quantization = kNvFp4; }},
       {"there is a global scale",
        [](auto& round) { round.dispatch.input.global_scale = &kUnread; }},
       {"MXFP8 needs a multiple of 32",
        [](auto& round) {
          round.dispatch.input.quantization = kMxFp8;
          round.dispatch.input.hidden = 48;
        }},
       {"NVFP4 needs a multiple of 32",
        [](auto& round) {
          round.dispatch.input.quantization = kNvFp4;
          round.dispatch.input.hidden = 48;
        }},
       {"scales but no format",
        [](auto& round) {
          round.dispatch.input.quantization = kNone;
          round.dispatch.input.scales = &kUnread;
        }},
       {"scale layout but no format",
        [](auto& round) {
          round.dispatch.input.quantization = kNone;
          round.dispatch.output.scale_layout = ScaleLayout::kRowMajor;
        }},
       {"FP8 has float scales",
        [](auto& round) { round.dispatch.output.scale_layout = ScaleLayout::kTiled; }},
       {"array of scales is null", [](auto& round) { round.dispatch.input.scales.emplace(); }},
       {"array of token scales is null",
        [](auto& round) { round.dispatch.input.token_scales.emplace(); }},
       {"output for token scales is null",
        [](auto& round) { round.dispatch.input.token_scales = &kUnread; }}});
}

TEST(LowLatencyArguments, OfACombinesFormatAndGate) {
  using enum Quantization;
  static constexpr std::uint32_t kUnread = 0;
  expect_refused(
      combine,
      {{"cannot send MXFP8", [](auto& round) { round.combine.input.quantization = kMxFp8; }},
       {"FP8 needs a multiple of 128",
        [](auto& round) {
          round.combine.input.quantization = kPlain;
          round.combine.input.hidden = 64;
        }},
       {"two formats",
        [](auto& round) {
          round.combine.input.quantization = kPlain;
          round.combine.input.logfmt = true;
        }},
       {"counters is null", [](auto& round) { round.combine.input.gate = Gate{}; }},
       {"gate's block is -1",
        [](auto& round) { round.combine.input.gate = Gate{&kUnread, 0, -1}; }},
       {"gate's number of SMs is 0",
        [](auto& round) { round.combine.input.gate = Gate{&kUnread, 0, 0, 0}; }}});
}

TEST(LowLatencyArguments, OfACombine) {
  expect_refused(
      combine,
      {{"multiple of 8", [](auto& round) { round.combine.input.hidden = 7; }},
       {"staging", [](auto& round) { round.combine.input.hidden = kMaxLowLatencyHidden; }},
       {"float8_e4m3", [](auto& round) { round.combine.input.type = Type::kFloat8E4M3; }},
       {"264 bytes apart", [](auto& round) { round.combine.input.row_stride = 132; }},
       {"stride", [](auto& round) { round.combine.input.row_stride = -128; }},
       {"stride", [](auto& round) { round.combine.input.row_stride = 1LL << 62; }},
       {"x is null", [](auto& round) { round.combine.input.x = nullptr; }},
       {"weights is null", [](auto& round) { round.combine.input.weights = nullptr; }},
       {"top-k is 1 but", [](auto& round) { round.combine.input.ids.topk = 1; }},
       {"ids are float32", [](auto& round) { round.combine.input.ids.type = Type::kFloat32; }},
       {"output is null", [](auto& round) { round.combine.output.x = nullptr; }},
       {"align it to 16", [](auto& round) { misalign(round.combine.output.x); }},
       {"float16", [](auto& round) {
          round.combine.input.logfmt = true;
          round.combine.input.type = Type::kFloat16;
        }}});
}

TEST(LowLatencyArguments, ACommunicatorWithoutStagingRefusesTheMode) {
  const LowLatencyCase reference({.tokens = {1}}, {.hidden = 8});
  run_ranks(1, [&](Rank& rank) {
    const auto round = LowLatencyRound::prepare(rank, reference);
    expect_error(refused(rank, "staging"), [&] { dispatch(round); });
  });
}

TEST(Tickets, OneCallTooManyIsRefusedBeforeItSends) {
  const LowLatencyCase reference({.tokens = {5, 3}});
  run_ranks(reference, [&](Rank& rank) {
    const auto first = LowLatencyRound::prepare(rank, reference);
    const auto second = LowLatencyRound::prepare(rank, reference);
    const auto third = LowLatencyRound::prepare(rank, reference);
    const std::array tickets{first.dispatch.send(), second.dispatch.send()};
    expect_error(refused(rank, "has not been received"),
                 [&] { std::ignore = third.dispatch.send(); });
    // Only one call is in flight now, but it is the call before the last one.
    receive(rank, tickets[1]);
    expect_error(refused(rank, "has not been received"), [&] { dispatch(third); });
    receive(rank, tickets[0]);
    third.run_and_verify();
    first.dispatch.verify();
    second.dispatch.verify();
  });
}

TEST(Tickets, ABadOrUsedOneDisturbsNeitherPeersNorCallsInFlight) {
  const LowLatencyCase reference({.tokens = {5, 3}});
  run_ranks(reference, [&](Rank& rank) {
    const auto round = LowLatencyRound::prepare(rank, reference);
    const auto expect_bad = [&](Ticket ticket) {
      if (rank.index() == 0)
        expect_error(refused(rank, "not in flight"), [&] { receive(rank, ticket); });
    };
    expect_bad(Ticket::kNone);
    const Ticket used = round.dispatch.send();
    expect_bad(static_cast<Ticket>(static_cast<std::uint64_t>(used) + 2));
    receive(rank, used);
    // Until a later call has taken the used ticket's place.
    for (int i = 0; i < 4; ++i) {
      const Ticket ticket = round.combine.send(round.dispatch.handle);
      expect_bad(used);
      expect_bad(Ticket::kNone);
      receive(rank, ticket);
    }
    round.verify();
  });
}

TEST(Staging, OfALargeModelLeavesRoomForTheRest) {
  constexpr std::size_t kMB = 1'000'000;
  constexpr std::size_t kRest = 9 * kMB;  // The window, the signals and rounding to pages.
  EXPECT_LE(staging_bytes({.ranks = 8, .max_tokens = 128, .hidden = 7168, .topk = 8}),
            80 * kMB - kRest);
  EXPECT_LE(staging_bytes({.ranks = 8, .max_tokens = 128, .hidden = 7168}), 250 * kMB - kRest);
}

TEST(Staging, OfTheLargestShapesDoesNotWrap) {
  for (const StagingShape& shape :
       {StagingShape{16, 2048, 5120},
        {kMaxRanksPerNode, kMaxLowLatencyTokens, kMaxLowLatencyHidden, kMaxTopK, Type::kFloat32},
        {kMaxRanks, kMaxLowLatencyTokens, kMaxLowLatencyHidden, kMaxTopK, Type::kFloat32}}) {
    const double four_areas = 4.0 * std::max(shape.ranks, shape.topk) * shape.max_tokens *
                              static_cast<double>(shape.hidden) * size_of(shape.type);
    EXPECT_GE(static_cast<double>(staging_bytes(shape)), four_areas);
    EXPECT_LE(static_cast<double>(staging_bytes(shape)), 1.1 * four_areas);
  }
}

TEST(Staging, NeverShrinksAsAShapeGrows) {
  for (const int ranks : {1, 8, kMaxRanksPerNode, kMaxRanks}) {
    for (const int topk : {1, 8, kMaxTopK - 1}) {
      for (int hidden = 8; hidden < 2200; hidden += 8) {
        const std::size_t bytes = staging_bytes({ranks, 33, hidden, topk});
        ASSERT_GE(staging_bytes({ranks, 34, hidden, topk}), bytes);
        ASSERT_GE(staging_bytes({ranks, 33, hidden + 8, topk}), bytes);
        ASSERT_GE(staging_bytes({ranks, 33, hidden, topk + 1}), bytes);
        ASSERT_GE(staging_bytes({ranks, 33, hidden, topk, Type::kFloat32}), bytes);
      }
    }
  }
}

TEST(Staging, OfABadShapeIsAnError) {
  const std::vector<std::pair<std::string, StagingShape>> shapes{
      {"ranks is 0", {0, 8, 128}},
      {"ranks is 1025", {kMaxRanks + 1, 8, 128}},
      {"max_tokens is 0", {2, 0, 128}},
      {"max_tokens is 32769", {2, kMaxLowLatencyTokens + 1, 128}},
      {"hidden size is -8", {2, 8, -8}},
      {"hidden size is 7", {2, 8, 7}},
      {"hidden size is 1048584", {2, 8, kMaxLowLatencyHidden + 8}},
      {"top-k is 0", {2, 8, 128, 0}},
      {"top-k is 33", {2, 8, 128, kMaxTopK + 1}},
      {"int64", {2, 8, 128, 2, Type::kInt64}}};
  for (const auto& bad : shapes) {
    expect_error({ErrorCode::kInvalidArgument, -1, {bad.first}},
                 [&] { staging_bytes(bad.second); });
  }
}

}  // namespace
}  // namespace shuttle::test
