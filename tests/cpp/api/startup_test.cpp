// Making a communicator: its settings, and failures, which must reach every rank.
#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>

#include "support/group.hpp"

namespace shuttle::test {
namespace {

void start(int rank, int ranks, const AllGather& all_gather, const Options& options) {
  const Communicator communicator(rank, ranks, all_gather, options);
}

void gather_alone(std::span<const std::byte> mine, std::span<std::byte> all) {
  std::ranges::copy(mine, all.begin());
}

/// Only rank 2 of 3 has the options that `spoil` makes.
void expect_every_rank_to_fail(const std::string& phrase, void (*spoil)(Options&)) {
  const Options usual = test_options();
  run_unconnected(3, [&](Rank& rank) {
    Options options = usual;
    if (rank.index() == 2) spoil(options);
    expect_error({ErrorCode::kSystem, 2, {"start-up: on rank 2", phrase}},
                 [&] { start(rank.index(), 3, rank.all_gather(), options); });
  });
}

TEST(Startup, AWindowOfAnOddSizeLeavesTheStagingAligned) {
  const auto all_gather = [](auto mine, auto all) { std::ranges::copy(mine, all.begin()); };
  const Communicator comm(0, 1, all_gather,
                          {.heap_bytes = 0, .window_bytes = 5'000'001, .staging_bytes = kMiB});
  EXPECT_EQ(comm.reserved_bytes() % 4096, 0U);
}

TEST(Startup, BadOptionsOnOneRankFailEveryRank) {
  expect_every_rank_to_fail("from 4 MiB to 1 GiB",
                            [](Options& options) { options.window_bytes = 4 * kMiB - 1; });
  expect_every_rank_to_fail("window_bytes is 8388608 but that of rank 0 is 4194304",
                            [](Options& options) { options.window_bytes = 8 * kMiB; });
  expect_every_rank_to_fail("is 1048576 but that of rank 0 is 0",
                            [](Options& options) { options.staging_bytes = kMiB; });
  expect_every_rank_to_fail("18446744073709551615 bytes of staging",
                            [](Options& options) { options.staging_bytes = SIZE_MAX; });
  expect_every_rank_to_fail("timeout", [](Options& options) { options.timeout_seconds = 0; });
  expect_every_rank_to_fail("warning_seconds is -1",
                            [](Options& options) { options.warning_seconds = -1; });
}

TEST(Startup, AHeapThatOneRankCannotAllocateFailsEveryRank) {
  expect_every_rank_to_fail("70368744177664 bytes",
                            [](Options& options) { options.heap_bytes = std::size_t{1} << 46U; });
  expect_every_rank_to_fail("smaller heap",
                            [](Options& options) { options.heap_bytes = SIZE_MAX; });
}

TEST(Startup, TwoRanksWithOneNumberFailEveryRank) {
  const Options options = test_options();
  run_unconnected(3, [&](Rank& rank) {
    expect_error({ErrorCode::kSystem, 2, {"calls itself rank 1"}},
                 [&] { start(std::min(rank.index(), 1), 3, rank.all_gather(), options); });
  });
}

TEST(Startup, AnImpossibleGroupIsRefusedBeforeAnyAllGather) {
  const AllGather never = [](auto /*mine*/, auto /*all*/) { throw std::logic_error("gathered"); };
  for (const std::pair<int, int>& group : {std::pair{0, 0}, {0, kMaxRanks + 1}, {-1, 2}, {2, 2}}) {
    expect_error({ErrorCode::kInvalidArgument, group.first, {"from 1 to 1024"}},
                 [&] { start(group.first, group.second, never, test_options()); });
  }
  expect_error({ErrorCode::kInvalidArgument, 0, {"all-gather"}},
               [] { start(0, 1, nullptr, test_options()); });
}

TEST(Startup, AnAllGatherThatDeliversNothingIsNoticed) {
  expect_error({ErrorCode::kSystem, 0, {"check the all-gather"}},
               [] { start(0, 2, [](auto /*mine*/, auto /*all*/) {}, test_options()); });
}

TEST(Startup, AStrayBitDoesNotTurnARecordIntoTheTextOfAnError) {
  const AllGather damaging = [](auto mine, auto all) {
    constexpr int kFailedFlag = 12;
    gather_alone(mine, all);
    all[kFailedFlag] ^= std::byte{1};
  };
  expect_error({ErrorCode::kSystem, 0, {"out of range; check the all-gather"}},
               [&] { start(0, 1, damaging, test_options()); });
}

TEST(Startup, AThreadWhoseMemoryIsNotFoundIsNamed) {
  const Options options = test_options();
  run_unconnected(2, [&](Rank& rank) {
    constexpr int kIntroductions = 2;  // The round in which a rank gives the key to its memory,
    constexpr int kKey = 96;           // and where.
    int round = 0;
    const AllGather damaging = [&](auto mine, auto all) {
      rank.all_gather()(mine, all);
      if (round++ == kIntroductions && rank.index() == 0) all[mine.size() + kKey] ^= std::byte{1};
    };
    expect_error({ErrorCode::kSystem, 0, {"sharing memory with rank 1", "check the all-gather"}},
                 [&] { start(rank.index(), 2, damaging, options); });
  });
}

TEST(Startup, WhatTheAllGatherThrowsReachesTheCaller) {
  const AllGather broken = [](auto /*mine*/, auto /*all*/) { throw std::domain_error("broken"); };
  EXPECT_THROW(start(0, 2, broken, test_options()), std::domain_error);
}

TEST(Environment, ABadValueIsAnErrorThatQuotesIt) {
  const std::vector<std::pair<const char*, const char*>> settings{
      {"SHUTTLE_BACKEND", "tpu"},  {"SHUTTLE_TIMEOUT", "10 parsecs"}, {"SHUTTLE_TIMEOUT", "-1"},
      {"SHUTTLE_TIMEOUT", "nan"},  {"SHUTTLE_HEAP_BYTES", "1.5"},     {"SHUTTLE_HEAP_BYTES", "-5"},
      {"SHUTTLE_VECTOR_COPY", "2"}};
  for (const auto& [name, value] : settings) {
    const ScopedVariable variable(name, value);
    expect_error({ErrorCode::kSystem, 0, {std::string(name) + " is '" + value + "'"}},
                 [] { start(0, 1, gather_alone, {}); });
  }
}

TEST(Environment, ChoosesTheBackEnd) {
  const ScopedVariable cpu("SHUTTLE_BACKEND", "cpu");
  EXPECT_EQ(default_backend(), Backend::kCpu);
  EXPECT_EQ(Communicator(0, 1, gather_alone, test_options()).backend(), Backend::kCpu);
  const ScopedVariable unknown("SHUTTLE_BACKEND", "tpu");
  expect_error({ErrorCode::kSystem, -1, {"cpu or cuda"}}, [] { default_backend(); });
}

TEST(Environment, GivesTheHeapSizeUnlessTheOptionsDo) {
  const ScopedVariable heap("SHUTTLE_HEAP_BYTES", "6291456");
  EXPECT_EQ(Communicator(0, 1, gather_alone).heap_bytes(), 6 * kMiB);
  EXPECT_EQ(Communicator(0, 1, gather_alone, {.heap_bytes = 2 * kMiB}).heap_bytes(), 2 * kMiB);
}

}  // namespace
}  // namespace shuttle::test
