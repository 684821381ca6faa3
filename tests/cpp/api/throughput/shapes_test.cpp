// Chosen shapes that random ones would seldom or never reach.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <iterator>

#include "support/calls.hpp"
#include "support/cluster.hpp"

namespace shuttle::test {
namespace {

constexpr int kPieceBytes = 14 * 1024;  // Longer rows travel in several pieces.
constexpr std::initializer_list<Order> kOrders{Order::kRankMajor, Order::kExpertMajor};

/// Runs each case with its rows in the heap, and then through the window, on one communicator.
void check_both_ways(const std::vector<RoundCase>& cases, std::size_t heap_bytes = 64 * kMiB) {
  const auto body = [&](Rank& rank) {
    rank.set_sms(1 + (rank.index() + 1) % 4);
    for (std::size_t i = 0; i < cases.size(); ++i) {
      for (const Place place : {Place::kHeap, Place::kOrdinary}) {
        SCOPED_TRACE("case " + std::to_string(i) + (place == Place::kHeap ? ", heap" : ", window"));
        Round::prepare(rank, cases[i], place).run_and_verify();
      }
    }
  };
  run_ranks(cases.front().routing.spec.ranks(), body, test_options(heap_bytes));
}

TEST(Shapes, IdleRanksStillServeTheirExperts) {
  std::vector<RoundCase> cases;
  for (const Order order : kOrders) {
    for (const std::vector<int>& tokens : {std::vector{4, 0}, {0, 0}, {4, 4}}) {
      cases.emplace_back(RoutingSpec{.tokens = tokens, .order = order});
    }
  }
  check_both_ways(cases);
}

TEST(Shapes, TokensWithoutExpertsGetTheirBiasesOrZeros) {
  std::vector<RoundCase> cases;
  for (const Order order : kOrders) {
    const RoutingSpec routing{.tokens = {5, 3}, .order = order, .none_percent = 100};
    cases.emplace_back(routing);
    cases.emplace_back(routing, DispatchSpec{}, CombineSpec{.second_bias = true});
  }
  check_both_ways(cases);
}

TEST(DeferredCounts, GiveTheRowsAndCountsOfAPlanThatWaits) {
  for (const Order order : kOrders) {
    const int alignment = order == Order::kExpertMajor ? 4 : 1;
    const RoundCase reference({.tokens = {6, 0, 70}, .order = order, .alignment = alignment});
    run_ranks(3, [&](Rank& rank) {
      Round waiting = Round::prepare(rank, reference);
      Round deferred = Round::prepare(rank, reference);
      waiting.plan.run();
      deferred.plan.routing.defer_counts = true;
      deferred.plan.run();
      Handle& handle = deferred.plan.handle;
      EXPECT_TRUE(handle.host_counts.empty());

      rank.communicator().await_counts(handle);
      EXPECT_EQ(handle.rows, waiting.plan.handle.rows);
      EXPECT_EQ(handle.host_counts, waiting.plan.handle.host_counts);
      deferred.dispatch.run(handle);
      deferred.combine.run(handle);
      rank.communicator().synchronize();
      deferred.plan.verify();
      deferred.dispatch.verify();
      deferred.combine.verify();
    });
  }
}

TEST(Shapes, RowsAroundTheSizeOfAPiece) {
  std::vector<RoundCase> cases;
  for (const Order order : kOrders) {
    for (const int bytes :
         {kPieceBytes - 16, kPieceBytes, kPieceBytes + 16, 3 * kPieceBytes + 16}) {
      cases.emplace_back(RoutingSpec{.tokens = {3, 1, 4}, .topk = 4, .order = order},
                         DispatchSpec{.hidden = bytes,
                                      .type = Type::kFloat8E4M3,
                                      .scales = ScaleSpec{.columns = bytes / 128}},
                         CombineSpec{.hidden = bytes / 2, .first_bias = true});
    }
  }
  check_both_ways(cases);
}

// A warp sends batches only if it has many tokens, and a batch must never mix a row's pieces.
TEST(Shapes, ManyTokensForEachWarp) {
  const std::vector<OutputSpec> weighed{{.factors = true, .gradients = true}};
  for (const std::vector<int>& tokens : {std::vector{403}, {401, 403}}) {
    std::vector<RoundCase> cases;
    for (const Order order : kOrders) {
      const RoutingSpec routing{.tokens = tokens, .topk = 2, .order = order};
      for (const int hidden : {256, kPieceBytes / 2 + 128}) {
        cases.emplace_back(routing, DispatchSpec{.hidden = hidden});
        cases.emplace_back(routing, DispatchSpec{.hidden = hidden, .outputs = weighed});
      }
      cases.emplace_back(routing,
                         DispatchSpec{.hidden = 640, .quantization = Quantization::kUe8m0});
    }
    check_both_ways(cases);
  }
}

TEST(Shapes, ScalesLongerThanTheRowAndThanAPiece) {
  std::vector<RoundCase> cases;
  for (const Order order : kOrders) {
    for (const ScaleSpec& scales :
         {ScaleSpec{.columns = kPieceBytes / 2 + 4},
          ScaleSpec{.type = Type::kByte, .columns = kPieceBytes + 1},
          ScaleSpec{.type = Type::kFloat16, .columns = kPieceBytes + 3, .column_major = true}}) {
      cases.emplace_back(RoutingSpec{.tokens = {3, 2}, .topk = 4, .order = order},
                         DispatchSpec{.hidden = 16, .type = Type::kByte, .scales = scales});
    }
  }
  check_both_ways(cases);
}

/// Runs the cases that `make(routing)` gives for both orders, on one node and on two.
void check_on_clusters(const std::function<std::vector<RoundCase>(const RoutingSpec&)>& make) {
  for (const Cluster& cluster : {Cluster{}, Cluster{2, 2, Topology::kRails}}) {
    const ScopedCluster scope(cluster);
    std::vector<RoundCase> cases;
    for (const Order order : kOrders) {
      std::ranges::move(make({.tokens = {5, 0, 7, 2},
                              .topk = 3,
                              .order = order,
                              .alignment = order == Order::kExpertMajor ? 4 : 1,
                              .spare_rows = 3,
                              .ranks_per_node = cluster.node_size}),
                        std::back_inserter(cases));
    }
    check_both_ways(cases);
  }
}

TEST(Shapes, QuantizedRowsOfSeveralPieces) {
  check_on_clusters([](const RoutingSpec& routing) {
    using enum Quantization;
    const std::vector<OutputSpec> outputs{
        {}, {.column_padding = 1, .clear_spare_rows = true}, {.clear_spare_rows = true}};
    std::vector<RoundCase> cases;
    for (const auto& [quantization, hidden] : {std::pair{kPlain, kPieceBytes + 128},
                                               {kPowerOfTwo, kPieceBytes},
                                               {kUe8m0, 2 * kPieceBytes + 640},
                                               {kMxFp8, kPieceBytes + 96},
                                               {kNvFp4, kPieceBytes + 32}}) {
      cases.emplace_back(
          routing,
          DispatchSpec{.hidden = hidden, .quantization = quantization, .outputs = outputs});
    }
    return cases;
  });
}

TEST(Shapes, FactorsOnRowsOfSeveralPieces) {
  check_on_clusters([](const RoutingSpec& routing) {
    const std::vector<OutputSpec> outputs{
        {.factors = true, .gradients = true},
        {.factors = true, .gradients = true, .clear_spare_rows = true},
        {.factors = true},
        {}};
    return std::vector{RoundCase(routing, {.hidden = kPieceBytes + 8, .outputs = outputs})};
  });
}

TEST(Shapes, RanksDropAllSomeOrNoneOfTheirRows) {
  check_on_clusters([](RoutingSpec routing) {
    using Rooms = std::vector<std::optional<int>>;
    std::vector<RoundCase> cases;
    for (const Rooms& rooms : {Rooms{0, 60, std::nullopt, 99}, Rooms(4, 0), Rooms(4, 100)}) {
      routing.room_percent = rooms;
      for (const PartialSums partial_sums : {PartialSums::kAll, PartialSums::kNone})
        cases.emplace_back(routing, DispatchSpec{}, CombineSpec{.partial_sums = partial_sums});
    }
    return cases;
  });
}

TEST(Window, ShortRowsWrapTheRings) {
  // A ring has at most 1024 slots, however small they are.
  std::vector<RoundCase> cases;
  for (const Order order : kOrders) {
    cases.emplace_back(RoutingSpec{.tokens = {6000, 1025, 4000}, .topk = 4, .order = order},
                       DispatchSpec{.hidden = 8, .scales = ScaleSpec{}}, CombineSpec{.hidden = 8});
  }
  check_both_ways(cases);
}

TEST(Window, LongRowsWrapTheRings) {
  // Each of 8 rings has 512 KiB, and the last rank gets about 2 MiB from each of two others.
  std::vector<RoundCase> cases;
  for (const auto& [order, bytes] : {std::pair{Order::kRankMajor, kPieceBytes + 16},
                                     {Order::kRankMajor, 2048},
                                     {Order::kExpertMajor, kPieceBytes}}) {
    const int tokens = static_cast<int>(2 * kMiB) / bytes;
    cases.emplace_back(RoutingSpec{.tokens = {tokens, 0, 3, tokens - 9, 0, 1, 0, 5},
                                   .experts = 16,
                                   .order = order,
                                   .hot_percent = 85},
                       DispatchSpec{.hidden = bytes / 2, .scales = ScaleSpec{.columns = 7}},
                       CombineSpec{.hidden = bytes / 4, .type = Type::kFloat32, .weights = false});
  }
  check_both_ways(cases);
}

TEST(Window, MoreRecordsThanItHolds) {
  // A token's ids and weights take 288 bytes at top-32, so 4 MiB hold those of 14563 tokens.
  std::vector<RoundCase> cases;
  for (const int tokens : {14'563, 14'564}) {
    cases.emplace_back(RoutingSpec{.tokens = {tokens - 500, 500},
                                   .experts = 2,
                                   .topk = kMaxTopK,
                                   .id_type = Type::kInt32,
                                   .hot_percent = 99},
                       DispatchSpec{.hidden = 8}, CombineSpec{.hidden = 8, .weights = false});
    ASSERT_EQ(cases.back().routing.ranks[1].rows_held, tokens);
  }
  check_both_ways(cases);
}

TEST(Window, MoreScalesThanItHoldsBesideRowsInTheHeap) {
  // A token's scales and its record take 4 KiB together, so those of 1024 tokens just fit.
  for (const Order order : kOrders) {
    for (const int tokens : {1024, 1025}) {
      const RoutingCase routing(
          {.tokens = {tokens - 24, 24}, .order = order, .none_percent = 0, .hot_percent = 100});
      const DispatchCase reference(routing, {.scales = ScaleSpec{.columns = 1016}});
      run_ranks(2, [&](Rank& rank) {
        PlanCall plan(rank, routing);
        const DispatchCall dispatch(rank, routing, reference, Place::kHeap, Place::kOrdinary);
        rank.barrier();
        plan.run();
        dispatch.run(plan.handle);
        dispatch.verify();
      });
    }
  }
}

/// Each of a rank's two rings to other nodes has 512 KiB, which the busy ranks fill several times.
void check_rings(const Cluster& cluster, Order order, int row_bytes, int tokens,
                 const ScaleSpec& scales) {
  const ScopedCluster scope(cluster);
  check_both_ways(
      {RoundCase({.tokens = {tokens, 0, 3, tokens / 2, 0, 1},
                  .experts = 12,
                  .topk = 4,
                  .order = order,
                  .ranks_per_node = cluster.node_size},
                 {.hidden = row_bytes, .type = Type::kFloat8E4M3, .scales = scales},
                 {.hidden = row_bytes / 4, .type = Type::kFloat32, .first_bias = true})});
}

TEST(RingsBetweenNodes, WrapWithTinyRows) {
  check_rings({3, 2, Topology::kRails}, Order::kRankMajor, 16, 24'000, {});
  if (kThreadSanitizer) return;  // A case takes seconds there; the next test has this order.
  check_rings({3, 2}, Order::kExpertMajor, 16, 24'000, {});
}

TEST(RingsBetweenNodes, WrapWithRowsOfSeveralPieces) {
  constexpr int kBytes = 2 * kPieceBytes + 16;
  const ScaleSpec scales{.columns = 225, .column_major = true};
  check_rings({3, 2, Topology::kRails}, Order::kExpertMajor, kBytes, 72, scales);
  if (!kThreadSanitizer) check_rings({3, 2}, Order::kRankMajor, kBytes, 72, scales);
}

TEST(RingsBetweenNodes, WrapOverTcp) {
  if (kThreadSanitizer) GTEST_SKIP() << "libfabric is slow under ThreadSanitizer";
  check_rings({3, 2, Topology::kRails, Link::kTcp}, Order::kRankMajor, 2048, 1000, {.columns = 16});
}

TEST(Handle, WorksWithAnotherCommunicatorOfTheSameRanks) {
  const RoundCase reference({.tokens = {9, 20, 4}, .order = Order::kExpertMajor});
  const Options options = test_options();
  run_ranks(3, [&](Rank& rank) {
    Round first = Round::prepare(rank, reference);
    first.run_and_verify();
    rank.connect(options);
    const Round second = Round::prepare(rank, reference);
    second.combine.run(first.plan.handle);
    second.dispatch.run(first.plan.handle);
    second.combine.verify();
    second.dispatch.verify();
  });
}

TEST(Traffic, ATokenCrossesOncePerRank) {
  constexpr int kHidden = 2048;
  const RoundCase reference({.tokens = {20, 30, 10}, .topk = 8, .order = Order::kExpertMajor},
                            {.hidden = kHidden}, {.hidden = kHidden});
  run_ranks(3, [&](Rank& rank) {
    Round::prepare(rank, reference).run_and_verify();
    int rows = 0;  // That it reads: its tokens in the dispatch, and its own tokens' in the combine.
    for (int peer = 0; peer < 3; ++peer) {
      if (peer == rank.index()) continue;
      rows += reference.routing.ranks[peer].tokens_per_rank[rank.index()] +
              reference.routing.ranks[rank.index()].tokens_per_rank[peer];
    }
    const double least = 1.0 * rows * kHidden * size_of(Type::kBFloat16);
    const auto bytes = static_cast<double>(rank.communicator().bytes_between_ranks());
    EXPECT_GE(bytes, least);
    EXPECT_LE(bytes, 1.05 * least);
  });
}

/// Small cases that between them run every kernel, with both copy paths, for compute-sanitizer.
void check_every_kernel(const std::vector<int>& tokens) {
  const RoutingSpec by_layout{.tokens = tokens, .topk = 3, .route_by = RouteBy::kLayout};
  const RoutingSpec by_mask{
      .tokens = tokens, .id_type = Type::kInt32, .route_by = RouteBy::kOwnMask, .spare_rows = 3};
  const RoutingSpec by_expert{
      .tokens = tokens, .topk = 3, .order = Order::kExpertMajor, .alignment = 4, .spare_rows = 2};
  RoutingSpec dropping = by_expert;
  dropping.room_percent.assign(tokens.size(), 70);
  const std::vector<RoundCase> cases{
      RoundCase(dropping, {.hidden = 512,
                           .quantization = Quantization::kUe8m0,
                           .outputs = {{.column_padding = 1, .clear_spare_rows = true}}}),
      RoundCase(by_layout, {.hidden = 384, .quantization = Quantization::kPlain}),
      RoundCase(by_layout, {.hidden = 96, .quantization = Quantization::kMxFp8}),
      RoundCase(by_expert, {.hidden = 544, .quantization = Quantization::kNvFp4}),
      RoundCase(by_expert, {.outputs = {{.factors = true, .gradients = true}}}),
      RoundCase(by_layout, {.scales = ScaleSpec{.columns = 4}}, {.first_bias = true}),
      RoundCase(by_mask, {.hidden = 8, .scales = ScaleSpec{.columns = 3, .column_major = true}},
                {.hidden = 8, .type = Type::kFloat16, .weights = false}),
      RoundCase(by_expert, {.scales = ScaleSpec{.type = Type::kFloat16, .columns = 5}}),
      RoundCase(by_expert,
                {.hidden = kPieceBytes + 16,
                 .type = Type::kByte,
                 .scales = ScaleSpec{.type = Type::kByte, .columns = 7}},
                {.hidden = kPieceBytes / 4 + 4,
                 .type = Type::kFloat32,
                 .first_bias = true,
                 .second_bias = true})};
  for (const char* vector_copy : {"0", "1"}) {
    const ScopedVariable path("SHUTTLE_VECTOR_COPY", vector_copy);
    check_both_ways(cases, 8 * kMiB);
  }
}

// Kernels of a single rank never wait for each other, so a tool may run them one at a time.
TEST(Memcheck, OneRank) { check_every_kernel({13}); }
TEST(Memcheck, TwoRanks) { check_every_kernel({7, 10}); }
TEST(Memcheck, ThreeRanks) { check_every_kernel({9, 0, 5}); }

TEST(Memcheck, OneRankRefusesAndThenFails) {
  const RoundCase reference({.tokens = {13}, .spare_rows = 0}, {.scales = ScaleSpec{}});
  run_ranks(1, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    rank.communicator().refuse("not this time", rank.launch());
    round.plan.run();
    --round.plan.handle.rows;
    expect_failure(rank, {ErrorCode::kCapacity, 0, {"room for"}},
                   [&] { round.combine.run(round.plan.handle); });
    round.combine.expect_poisoned();
  });
}

}  // namespace
}  // namespace shuttle::test
