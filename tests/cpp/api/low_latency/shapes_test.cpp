// Low-latency rounds of chosen shapes, and chosen orders of their sends and receives.
#include <gtest/gtest.h>

#include <array>
#include <chrono>
#include <thread>

#include "support/cluster.hpp"
#include "support/low_latency_calls.hpp"

namespace shuttle::test {
namespace {

using Cases = std::vector<LowLatencyCase>;
using Dispatch = LowLatencyDispatchSpec;
using Combine = LowLatencyCombineSpec;

constexpr std::initializer_list<Quantization> kQuantizations{
    Quantization::kPlain, Quantization::kPowerOfTwo, Quantization::kUe8m0};

/// Every rank's send has ended before any receives, so no kernel waits for another.
void receive_after_all(Rank& rank, Ticket ticket) {
  rank.communicator().synchronize();
  rank.barrier();
  receive(rank, ticket);
}

/// Runs each case in whole calls, and then as sends and receives, on one communicator.
void check_both_ways(const Cases& cases, Place place = Place::kOrdinary) {
  const auto body = [&](Rank& rank) {
    rank.set_sms(1 + (rank.index() + 1) % 4);
    for (std::size_t i = 0; i < cases.size(); ++i) {
      SCOPED_TRACE("case " + std::to_string(i));
      LowLatencyRound::prepare(rank, cases[i], place).run_and_verify();

      SCOPED_TRACE("as sends and receives");
      const auto round = LowLatencyRound::prepare(rank, cases[i], place);
      const Ticket dispatched = round.dispatch.send();
      round.dispatch.overwrite_input();
      receive_after_all(rank, dispatched);
      const Ticket combined = round.combine.send(round.dispatch.handle);
      round.combine.overwrite_input();
      receive_after_all(rank, combined);
      round.verify();
    }
  };
  run_ranks(cases.front().routing.spec.ranks(), body, options_for(cases));
}

TEST(LowLatencyShapes, ScalesOfSeveralTiles) {
  // An expert's rows fill two tiles and start a third.
  const RoutingSpec routing{
      .tokens = {131, 130}, .experts = 3, .none_percent = 0, .hot_percent = 100};
  check_both_ways({LowLatencyCase(routing, {.hidden = 96, .quantization = Quantization::kNvFp4}),
                   LowLatencyCase(routing, {.hidden = 160,
                                            .quantization = Quantization::kMxFp8,
                                            .scale_layout = ScaleLayout::kTiled})});
}

TEST(LowLatencyShapes, MoreWordsOfScalesThanAWarpTakesAtOnce) {
  const Dispatch nvfp4{.hidden = 8224,
                       .quantization = Quantization::kNvFp4,
                       .prequantized_percent = 50,
                       .token_scales = true};
  check_both_ways({LowLatencyCase({.tokens = {2, 1, 2, 1}}, nvfp4, {.hidden = 8320, .fp8 = true})});
}

TEST(LowLatencyShapes, EveryQuantization) {
  Cases cases;
  for (const Quantization quantization : kQuantizations) {
    // The last word of UE8M0 scales has three, no and one unused bytes.
    for (const int hidden : {128, 1024, 2944}) {
      cases.emplace_back(RoutingSpec{.tokens = {5, 2, 7}, .topk = 3},
                         Dispatch{.hidden = hidden, .quantization = quantization});
    }
  }
  check_both_ways(cases);
}

TEST(LowLatencyShapes, EveryTypeAndRowStride) {
  Cases cases;
  for (const Type type : {Type::kBFloat16, Type::kFloat16, Type::kFloat32}) {
    for (const auto& [hidden, padding] : {std::pair{8, 0}, {8, 8}, {2880, 40}}) {
      cases.emplace_back(RoutingSpec{.tokens = {5, 3}, .topk = 3},
                         Dispatch{.hidden = hidden, .type = type},
                         Combine{.hidden = hidden, .type = type, .padding = padding});
    }
  }
  check_both_ways(cases);
}

TEST(LowLatencyShapes, LongRows) {
  constexpr int kHidden = 40 * 1024 + 128;
  const RoutingSpec routing{.tokens = {2, 1}, .experts = 3};
  check_both_ways(
      {LowLatencyCase(routing, {.hidden = kHidden, .quantization = Quantization::kUe8m0},
                      {.hidden = kHidden, .logfmt = true}),
       LowLatencyCase(routing, {.hidden = kHidden + 8, .type = Type::kFloat32},
                      {.hidden = kHidden + 8, .type = Type::kFloat32})});
}

TEST(LowLatencyShapes, TheRowsOfALargeModel) {
  check_both_ways(
      {LowLatencyCase({.tokens = {2, 1, 0, 2, 2, 1, 2, 2}, .experts = 16, .topk = 8},
                      {.hidden = 7168, .quantization = Quantization::kPlain}, {.hidden = 7168})});
}

TEST(LowLatencyShapes, IdsOfEitherTypeThatRepeatOrChangeBeforeTheCombine) {
  Cases cases;
  for (const Type dispatched : {Type::kInt32, Type::kInt64}) {
    for (const Type combined : {Type::kInt32, Type::kInt64}) {
      cases.emplace_back(RoutingSpec{.tokens = {9, 4, 6},
                                     .experts = combined == dispatched ? 5 : 96,
                                     .topk = kMaxTopK,
                                     .id_type = dispatched},
                         Dispatch{}, Combine{.id_type = combined});
    }
  }
  check_both_ways(cases);
}

TEST(LowLatencyShapes, IdleRanksAndTokensWithoutExperts) {
  Cases cases;
  for (const std::vector<int>& tokens : {std::vector{4, 0}, {0, 0}, {4, 4}}) {
    cases.emplace_back(RoutingSpec{.tokens = tokens},
                       Dispatch{.quantization = Quantization::kPlain},
                       Combine{.id_type = Type::kInt64});
  }
  cases.emplace_back(RoutingSpec{.tokens = {4, 3}, .none_percent = 100});
  check_both_ways(cases);
}

TEST(LowLatencyShapes, ManyTokens) {
  Cases cases;
  for (const std::vector<int>& tokens : {std::vector{128, 127, 33}, {129, 32, 0}, {1, 1100, 257}}) {
    cases.emplace_back(RoutingSpec{.tokens = tokens, .experts = 6, .topk = 3},
                       Dispatch{.hidden = 8}, Combine{.hidden = 8});
  }
  check_both_ways(cases);
}

TEST(LowLatencyShapes, TheMostTokensThatACallMayHave) {
  check_both_ways({LowLatencyCase({.tokens = {3, kMaxLowLatencyTokens}, .experts = 2, .topk = 1},
                                  {.hidden = 8}, {.hidden = 8})});
}

TEST(LowLatencyShapes, OneExpertFilledToItsCapacity) {
  const LowLatencyCase reference({.tokens = {40, 40, 40}, .none_percent = 0, .hot_percent = 100},
                                 {.quantization = Quantization::kPlain});
  ASSERT_EQ(reference.routing.ranks[2].counts.back(), reference.routing.capacity());
  check_both_ways({reference});
}

TEST(LowLatencyShapes, TheMostExperts) {
  for (const std::vector<int>& tokens : {std::vector{6}, {3, 0, 4}}) {
    check_both_ways({LowLatencyCase({.tokens = tokens, .experts = kMaxExperts, .topk = kMaxTopK},
                                    {.hidden = 8}, {.hidden = 8})});
  }
}

TEST(LowLatencyShapes, FewerExpertsThanRanks) {
  Cases cases;
  for (const int experts : {1, 3}) {
    cases.emplace_back(RoutingSpec{.tokens = {3, 1, 4, 1, 5}, .experts = experts},
                       Dispatch{.quantization = Quantization::kUe8m0});
  }
  check_both_ways(cases);
}

TEST(LowLatencyShapes, WithoutTheOptionalOutputs) {
  check_both_ways({LowLatencyCase({.tokens = {5, 3}},
                                  {.quantization = Quantization::kPlain, .optional_outputs = false},
                                  {.waits = false}, /*spare_tokens=*/6)});
}

TEST(LowLatencyShapes, LogFmtLosesAtMostHalfAStep) {
  Cases cases;
  // Blocks of 1024 and of 512, the latter with a rest and without; and a rest alone.
  for (const int hidden : {2048, 1536, 1160, 264}) {
    for (const int topk : {1, 4}) {
      cases.emplace_back(RoutingSpec{.tokens = {12, 9}, .experts = 4, .topk = topk}, Dispatch{},
                         Combine{.hidden = hidden, .padding = topk == 1 ? 0 : 8, .logfmt = true});
    }
  }
  check_both_ways(cases);
}

TEST(LowLatencyShapes, AnyNumberOfSms) {
  const LowLatencyCase reference({.tokens = {40, 3}, .experts = 10, .topk = 4},
                                 {.hidden = 640, .quantization = Quantization::kUe8m0},
                                 {.hidden = 640});
  run_ranks(reference, [&](Rank& rank) {
    for (const int sms : {0, 1, 7, 1'000'000}) {
      SCOPED_TRACE("sms " + std::to_string(sms));
      rank.set_sms(sms);
      LowLatencyRound::prepare(rank, reference).run_and_verify();
    }
  });
}

TEST(LowLatencyHandles, CanBeDispatchedIntoAgainAndCombinedManyTimes) {
  const Cases cases{LowLatencyCase({.tokens = {5, 3}, .seed = 1}),
                    LowLatencyCase({.tokens = {5, 3}, .seed = 2})};
  const auto body = [&](Rank& rank) {
    const auto first = LowLatencyRound::prepare(rank, cases[0]);
    auto second = LowLatencyRound::prepare(rank, cases[1]);
    second.dispatch.handle.memory = first.dispatch.handle.memory;
    first.run_and_verify();
    second.dispatch.run();
    second.dispatch.run();
    for (int i = 0; i < 5; ++i) second.combine.run(second.dispatch.handle);
    second.combine.verify();
    second.dispatch.verify(/*runs=*/2);
  };
  run_ranks(2, body, options_for(cases));
}

using LowLatencyNodes = ClusterTest;

INSTANTIATE_TEST_SUITE_P(
    , LowLatencyNodes,
    testing::Values(Cluster{1, 3}, Cluster{2, 3}, Cluster{2, 3, Topology::kRails},
                    Cluster{3, 2, Topology::kMesh, Link::kOrderedWire, /*eager=*/true},
                    Cluster{3, 2, Topology::kRails, Link::kOrderedWire, /*eager=*/true},
                    Cluster{2, 2, Topology::kRails, Link::kTcp}),
    testing::PrintToStringParamName());

TEST_P(LowLatencyNodes, EveryWireFormatInRowsOfSeveralPackets) {
  const RoutingSpec routing{.tokens = GetParam().each_rank({2, 0, 1}), .experts = 6, .topk = 3};
  // Rows of exactly one packet, and of the 4080 bytes that one holds beside a flag.
  Cases cases{LowLatencyCase(routing, {.hidden = 2048}, {.hidden = 2040})};
  cases.emplace_back(routing, Dispatch{.hidden = 2040}, Combine{.hidden = 2048});
  for (const Quantization quantization : kQuantizations) {
    cases.emplace_back(routing, Dispatch{.hidden = 4224, .quantization = quantization},
                       Combine{.hidden = 4232,
                               .id_type = Type::kInt32,
                               .logfmt = quantization != Quantization::kPlain});
  }
  check_both_ways(cases);
}

TEST_P(LowLatencyNodes, AHotRankReturnsMoreRowsThanAStagingBufferHolds) {
  // A staging buffer holds a row for each slot of one rank's tokens, and rank 1 returns those of
  // all.
  const int ranks = GetParam().ranks();
  check_both_ways({LowLatencyCase({.tokens = GetParam().each_rank({8}),
                                   .experts = 8 * ranks,
                                   .topk = 8,
                                   .none_percent = 0,
                                   .only_to = 1},
                                  {.hidden = 8}, {.hidden = 520, .type = Type::kFloat32})});
}

TEST_P(LowLatencyNodes, RanksReceiveTwoCallsInOppositeOrders) {
  const Cluster& cluster = GetParam();
  const Cases cases{LowLatencyCase({.tokens = cluster.each_rank({5, 3, 4})},
                                   {.quantization = Quantization::kPlain}),
                    LowLatencyCase({.tokens = cluster.each_rank({1, 9, 0}), .topk = 4},
                                   {.hidden = 264}, {.hidden = 264})};
  const auto body = [&](Rank& rank) {
    const auto a = LowLatencyRound::prepare(rank, cases[0]);
    const auto b = LowLatencyRound::prepare(rank, cases[1]);
    const auto receive_both = [&](std::array<Ticket, 2> tickets) {
      receive(rank, tickets[rank.index() % 2]);
      receive(rank, tickets[1 - rank.index() % 2]);
    };
    receive_both({a.dispatch.send(), b.dispatch.send()});
    receive_both({b.combine.send(b.dispatch.handle), a.combine.send(a.dispatch.handle)});
    a.verify();
    b.verify();
  };
  run_ranks(cluster.ranks(), body, options_for(cases));
}

TEST_P(LowLatencyNodes, ASendNeedsNoPeerAndAReceiveOnlyTheirSends) {
  const LowLatencyCase reference({.tokens = GetParam().each_rank({5, 3})});
  run_ranks(reference, [&](Rank& rank) {
    const auto round = LowLatencyRound::prepare(rank, reference);
    const auto in_turn = [&](const std::function<void()>& action) {
      for (int turn = 0; turn < GetParam().ranks(); ++turn) {
        if (turn == rank.index()) action();
        rank.communicator().synchronize();
        rank.barrier();
      }
    };
    Ticket ticket = Ticket::kNone;
    in_turn([&] { ticket = round.dispatch.send(); });
    in_turn([&] {
      receive(rank, ticket);
      ticket = round.combine.send(round.dispatch.handle);
    });
    in_turn([&] { receive(rank, ticket); });
    round.verify();
  });
}

TEST(LowLatencyStatistics, ChargeAWaitToTheLateRank) {
  const LowLatencyCase reference({.tokens = {5, 3, 4}});
  run_ranks(reference, [&](Rank& rank) {
    const auto round = LowLatencyRound::prepare(rank, reference);
    const auto check = [&](const auto& call, Ticket ticket) {
      // Far less than the delay, in cycles or in nanoseconds, as this rank may be held up too.
      constexpr std::int64_t kMin = 5'000'000;
      receive(rank, ticket);
      if (rank.index() == 0) {
        EXPECT_GT(call.waits()[1], call.waits()[0] + kMin);
      }
    };
    const auto delay = [&] {
      rank.barrier();
      if (rank.index() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    };
    delay();
    check(round.dispatch, round.dispatch.send());
    delay();
    check(round.combine, round.combine.send(round.dispatch.handle));
  });
}

/// Small cases that between them run every path of every kernel, for compute-sanitizer.
void check_every_kernel(const std::vector<int>& tokens) {
  const RoutingSpec mixed{.tokens = tokens, .experts = 5, .topk = 3};
  // The last rows of the arrays are in use if all ranks have as many tokens.
  const RoutingSpec full{.tokens = tokens,
                         .experts = 3,
                         .id_type = Type::kInt32,
                         .none_percent = 0,
                         .hot_percent = 100};
  check_both_ways({LowLatencyCase(mixed, {.hidden = 384, .quantization = Quantization::kPlain},
                                  {.hidden = 1024, .id_type = Type::kInt32, .logfmt = true}),
                   LowLatencyCase(full, {.hidden = 640, .quantization = Quantization::kUe8m0},
                                  {.hidden = 520, .padding = 8, .logfmt = true}),
                   LowLatencyCase(mixed, {.hidden = 128, .quantization = Quantization::kPowerOfTwo},
                                  {.hidden = 128, .gate_block_rows = 0}),
                   LowLatencyCase(full,
                                  {.hidden = 96,
                                   .quantization = Quantization::kMxFp8,
                                   .scale_layout = ScaleLayout::kRowMajor,
                                   .token_scales = true},
                                  {.hidden = 640, .fp8 = true}),
                   LowLatencyCase(full, {.hidden = 544, .quantization = Quantization::kNvFp4},
                                  {.hidden = 128, .fp8 = true, .gate_block_rows = 2}),
                   LowLatencyCase(full, {.hidden = 288,
                                         .quantization = Quantization::kNvFp4,
                                         .prequantized_percent = 100,
                                         .token_scales = true}),
                   LowLatencyCase(full, {.hidden = 8}, {.hidden = 8, .id_type = Type::kInt64}),
                   LowLatencyCase(mixed, {.hidden = 264, .type = Type::kFloat16},
                                  {.hidden = 264, .type = Type::kFloat16}),
                   LowLatencyCase(full, {.hidden = 1032, .type = Type::kFloat32},
                                  {.hidden = 1032, .type = Type::kFloat32})},
                  Place::kExact);
}

TEST(Memcheck, LowLatencyOnOneRank) { check_every_kernel({7}); }
TEST(Memcheck, LowLatencyOnTwoRanks) { check_every_kernel({5, 5}); }
TEST(Memcheck, LowLatencyOnThreeRanks) { check_every_kernel({3, 0, 6}); }

}  // namespace
}  // namespace shuttle::test
