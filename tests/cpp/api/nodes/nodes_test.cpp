// What only a group of several nodes has: its settings, limits and traffic, and how its ranks end.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

#include "support/cluster.hpp"
#include "support/low_latency_calls.hpp"

namespace shuttle::test {
namespace {

using Phrases = std::vector<std::string>;
using enum Topology;

// Start-up.

/// Every rank has `network`, or else only the last one.
void expect_no_start(int ranks, const NetworkOptions& network, const Phrases& phrases,
                     bool only_last = false) {
  Options usual = test_options(0);
  usual.window_bytes = 5 * kMiB;  // 32 KiB for each of 160 ranks.
  usual.staging_bytes = kMiB;     // Only a group that has some can be eager.
  run_unconnected(ranks, [&](Rank& rank) {
    Options options = usual;
    if (!only_last || rank.index() == ranks - 1) options.network = network;
    const auto culprit = only_last ? std::optional(ranks - 1) : std::nullopt;
    expect_error({ErrorCode::kSystem, culprit, phrases}, [&] {
      const Communicator communicator(rank.index(), ranks, rank.all_gather(), options);
    });
  });
}

TEST(NodesStartup, UnequalNodesAreRefused) {
  const ScopedCluster scope({2, 4});
  expect_no_start(6, {}, {"6 ranks", "4"});
  expect_no_start(5, {.ranks_per_node = 2}, {"5 ranks", "2"});
  for (const int size : {0, -2}) {
    expect_no_start(4, {.ranks_per_node = size}, {"ranks_per_node", std::to_string(size)});
  }
}

TEST(NodesStartup, GroupsBeyondTheLimitsAreRefused) {
  if (on_gpu()) GTEST_SKIP() << kTooFewQueues;
  expect_no_start(kMaxRanksPerNode + 1, {}, {"72", "SHUTTLE_RANKS_PER_NODE"});
  const ScopedCluster scope({2, 2});
  expect_no_start(2 * (kMaxRanksPerNode + 1), {.ranks_per_node = kMaxRanksPerNode + 1}, {"72"});
  expect_no_start(kMaxNodes + 1, {.ranks_per_node = 1}, {"128"});
  expect_no_start(161, {.ranks_per_node = 7}, {"window_bytes", "at least 5275648"});
}

TEST(NodesStartup, ARankWithOtherSettingsFailsEveryRank) {
  const ScopedCluster scope({2, 2, kMesh, Link::kOrderedWire});
  const std::vector<std::pair<std::string, NetworkOptions>> settings{
      {"ranks_per_node", {.ranks_per_node = 1}},
      {"topology", {.topology = kRails}},
      {"network", {.network = Network::kLibfabric}},
      {"eager", {.eager = true}},
      {"host_staging", {.host_staging = true}}};
  for (const auto& [name, network] : settings) {
    expect_no_start(4, network, {name}, /*only_last=*/true);
  }
}

TEST(NodesStartup, ABadVariableIsAnErrorThatQuotesIt) {
  const ScopedCluster scope({2, 1});
  const std::vector<std::pair<const char*, const char*>> settings{
      {"SHUTTLE_RANKS_PER_NODE", "two"}, {"SHUTTLE_RANKS_PER_NODE", "1.5"},
      {"SHUTTLE_TOPOLOGY", "ring"},      {"SHUTTLE_NETWORK", "verbs"},
      {"SHUTTLE_EAGER", "maybe"},        {"SHUTTLE_HOST_STAGING", "2"},
      {"SHUTTLE_SERVICE_LEVEL", "16"},   {"SHUTTLE_WIRE", "speed=3"},
      {"SHUTTLE_WIRE", "jitter=much"}};
  for (const auto& [name, value] : settings) {
    const ScopedVariable variable(name, value);
    expect_no_start(2, {}, {name, value});
  }
}

TEST(NodesStartup, EagerDeliveryIsRefusedWherePacketsMayLandOutOfOrder) {
  for (const Link link : {Link::kSplittingWire, Link::kTcp}) {
    const ScopedCluster scope({2, 2, kMesh, link});
    expect_no_start(4, {.eager = true}, {"order", "SHUTTLE_EAGER"});
  }
}

TEST(NodesStartup, NvshmemIsRefusedForRanksThatAreThreads) {
  expect_no_start(2, {.ranks_per_node = 1, .network = Network::kNvshmem}, {"NVSHMEM"});
}

TEST(NodesStartup, ANodeWithRoomForEveryRankUsesNoNetwork) {
  const ScopedCluster scope({2, 2});
  const RoundCase reference({.tokens = {6, 9, 7, 5}, .topk = 4}, {}, {.first_bias = true});
  for (const int size : {4, 7}) {
    Options options = test_options();
    // The options override the environment, and the splitting wire would refuse these.
    options.network = {.ranks_per_node = size, .topology = kRails, .eager = true};
    options.staging_bytes = kMiB;
    const auto body = [&](Rank& rank) {
      EXPECT_EQ(rank.communicator().ranks_per_node(), 4);
      Round::prepare(rank, reference).run_and_verify();
      EXPECT_EQ(rank.communicator().bytes_between_nodes(), 0U);
    };
    run_ranks(4, body, options);
  }
}

TEST(NodesStaging, GrowsForRailsAndEagerDeliveryWhetherOptionsOrVariablesAsk) {
  const auto bytes = [](const NetworkOptions& network) {
    return staging_bytes(
        {.ranks = 16, .max_tokens = 64, .hidden = 2048, .topk = 8, .network = network});
  };
  const std::size_t mesh = bytes({.ranks_per_node = 4});
  const std::size_t both = bytes({.ranks_per_node = 4, .topology = kRails, .eager = true});
  EXPECT_GT(bytes({.ranks_per_node = 4, .topology = kRails}), mesh);
  EXPECT_GT(bytes({.ranks_per_node = 4, .eager = true}), mesh);
  EXPECT_EQ(bytes({.topology = kRails}), bytes({.ranks_per_node = 8, .topology = kRails}));

  const ScopedCluster scope({4, 4, kRails, Link::kOrderedWire, /*eager=*/true});
  EXPECT_EQ(bytes({}), both);
  EXPECT_EQ(bytes({.topology = kMesh, .eager = false}), mesh);
}

// Calls.

/// Runs a round of each mode, with a second throughput round while a dispatch is in flight.
void check_both_modes(const Cluster& cluster, int experts) {
  const ScopedCluster scope(cluster);
  const RoutingSpec routing{.tokens = cluster.each_rank({1, 0, 2}),
                            .experts = experts,
                            .topk = 4,
                            .route_by = RouteBy::kLayout,
                            .ranks_per_node = cluster.node_size};
  const RoundCase throughput(routing, {}, {.first_bias = true});
  const LowLatencyCase decode(routing, {.hidden = 8}, {.hidden = 8});
  Options options = options_for(decode);
  options.window_bytes = std::max(4 * kMiB, cluster.ranks() * kMiB / 32);
  const auto body = [&](Rank& rank) {
    EXPECT_EQ(rank.communicator().ranks_per_node(), cluster.node_size);
    Round first = Round::prepare(rank, throughput);
    Round second = Round::prepare(rank, throughput, Place::kOrdinary);
    const auto round = LowLatencyRound::prepare(rank, decode);
    rank.set_sms(1);
    first.run_and_verify();
    const Ticket ticket = round.dispatch.send();
    second.run_and_verify();
    receive(rank, ticket);
    round.combine.run(round.dispatch.handle);
    round.verify();
  };
  run_ranks(cluster.ranks(), body, options);
}

TEST(Nodes, OneCommunicatorSwitchesBetweenTheModes) {
  for (const Topology topology : {kMesh, kRails}) check_both_modes({2, 3, topology}, 12);
}

TEST(Nodes, MayHaveMoreRanksInAllThanOneCan) {
  if (on_gpu()) GTEST_SKIP() << kTooFewQueues;
  if (kSanitized) GTEST_SKIP() << "hundreds of threads take too long under a sanitizer";
  check_both_modes({20, 8, kRails}, 160);
}

TEST(Nodes, AHandleWorksWithTheSameNodesOnly) {
  const ScopedCluster scope({2, 2});
  const RoundCase reference({.tokens = {9, 20, 4, 7}, .topk = 4, .ranks_per_node = 2});
  const ExpectedError stale{
      ErrorCode::kInvalidArgument, std::nullopt, {"not from a dispatch that it completed"}};
  for (const int size : {2, 1, 4}) {
    Options other = test_options();
    other.network = {.ranks_per_node = size, .topology = kRails};
    run_ranks(4, [&](Rank& rank) {
      Round first = Round::prepare(rank, reference);
      first.plan.run();
      const Handle& handle = first.plan.handle;
      rank.connect(other);
      const Round round = Round::prepare(rank, reference);
      if (size != 2) {
        expect_failure(rank, stale, [&] { round.dispatch.run(handle); });
        return round.dispatch.expect_poisoned();
      }
      round.combine.run(handle);
      round.dispatch.run(handle);
      round.combine.verify();
      round.dispatch.verify();
    });
  }
}

TEST(Nodes, ABiasThatOverlapsTheOutputIsRefused) {
  const ScopedCluster scope({2, 1});
  const RoundCase reference({.tokens = {5, 5}, .ranks_per_node = 1});
  run_ranks(2, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    round.plan.run();
    for (const int bias : {0, 1}) {
      CombineCall bad = round.combine;
      bad.input.biases[bias] = static_cast<const std::byte*>(bad.result()) + bias * kRowAlignment;
      expect_error({ErrorCode::kInvalidArgument, rank.index(), {"bias", "overlap"}},
                   [&] { bad.run(round.plan.handle); });
    }
    round.run_and_verify();
  });
}

TEST(Nodes, ALowLatencyCallHasAtMostTheSlotsThatASignalCanCount) {
  constexpr int kTooManyTokens = ((1 << 18) - 128) / kMaxTopK;
  const ScopedCluster scope({2, 1});
  // Under a sanitizer the call keeps its capacity, but does not fill it.
  const int tokens = kSanitized ? 100 : kTooManyTokens - 1;
  const LowLatencyCase reference({.tokens = {tokens, 1},
                                  .experts = 2 * kMaxTopK,
                                  .topk = kMaxTopK,
                                  .none_percent = 0,
                                  .only_to = 1},
                                 {.hidden = 8, .optional_outputs = false}, {.hidden = 8},
                                 kTooManyTokens - 1 - tokens);
  run_ranks(reference, [&](Rank& rank) {
    const auto round = LowLatencyRound::prepare(rank, reference);
    LowLatencyDispatchCall bad = round.dispatch;
    bad.handle.max_tokens = kTooManyTokens;
    expect_error(
        {ErrorCode::kInvalidArgument, rank.index(), {"max_tokens is 8188", "at most 262015"}},
        [&] { bad.run(); });
    round.run_and_verify();
  });
}

/// Compares the group's traffic with `row_bytes` for each token and each other node that it names.
void check_traffic(const RoundCase& reference, int dispatched_bytes, int combined_bytes) {
  const RoutingSpec& spec = reference.routing.spec;
  std::atomic<std::uint64_t> there = 0;
  std::atomic<std::uint64_t> back = 0;
  run_ranks(spec.ranks(), [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    round.plan.run();
    round.dispatch.run(round.plan.handle);
    const std::uint64_t so_far = rank.communicator().bytes_between_nodes();
    round.combine.run(round.plan.handle);
    there += so_far;
    back += rank.communicator().bytes_between_nodes() - so_far;
    round.dispatch.verify();
    round.combine.verify();
  });
  double crossings = 0;
  for (int rank = 0; rank < spec.ranks(); ++rank) {
    for (int node = 0; node < spec.nodes(); ++node) {
      if (node == rank / spec.node_size()) continue;
      crossings += reference.routing.ranks[rank].tokens_per_node[node];
    }
  }
  for (const double copies : {static_cast<double>(there) / dispatched_bytes / crossings,
                              static_cast<double>(back) / combined_bytes / crossings}) {
    EXPECT_GE(copies, 1.0);
    EXPECT_LE(copies, 1.05);
  }
}

TEST(Traffic, ATokenCrossesOncePerNode) {
  constexpr int kHidden = 7168;
  constexpr int kScales = kHidden / 128;
  RoutingSpec routing{
      .tokens = {20, 12, 0, 16, 10, 14}, .experts = 48, .topk = 8, .ranks_per_node = 2};
  {
    const ScopedCluster scope({3, 2, kRails});
    const DispatchSpec fp8{kHidden, Type::kFloat8E4M3, ScaleSpec{.columns = kScales}};
    check_traffic(RoundCase(routing, fp8, {.hidden = kHidden}), kHidden + 4 * kScales, 2 * kHidden);
  }
  const ScopedCluster scope({2, 3});
  routing.order = Order::kExpertMajor;
  routing.ranks_per_node = 3;
  check_traffic(RoundCase(routing, {.hidden = kHidden}, {.hidden = kHidden}), 2 * kHidden,
                2 * kHidden);
}

// Refusals.

/// Rank 0 hears of rank 3's rows late, and its local peer of rank 3's refusal at once.
TEST(NodesRefusal, OfALaterCallFailsNoReceiveBehindASlowProxy) {
  const ScopedCluster cluster({.nodes = 2, .node_size = 2, .lag = 100'000});
  const LowLatencyCase reference({.tokens = {6, 9, 7, 5}, .topk = 3, .ranks_per_node = 2});
  run_ranks(reference, [&](Rank& rank) {
    const auto round = LowLatencyRound::prepare(rank, reference);
    const Ticket ticket = round.dispatch.send();
    rank.communicator().refuse("every rank does", rank.launch());
    receive(rank, ticket);
    rank.communicator().synchronize();
    round.dispatch.verify();
  });
}

TEST(NodesRefusal, GivesItsReasonEvenIfTheNextCallOvertakesIt) {
  const LowLatencyCase reference({.tokens = {0, 0}, .topk = 1, .ranks_per_node = 1});
  for (int seed = 0; seed < 8; ++seed) {
    const ScopedCluster cluster(
        {.nodes = 2, .node_size = 1, .link = Link::kOrderedWire, .seed = seed, .jitter = 20'000});
    run_ranks(reference, [&](Rank& rank) {
      const auto round = LowLatencyRound::prepare(rank, reference);
      if (rank.index() == 1) rank.communicator().refuse("out of tea", rank.launch());
      expect_failure(rank, {ErrorCode::kInvalidArgument, 1, {"out of tea"}},
                     [&] { round.dispatch.run(); });
    });
  }
}

// Ending.

/// The wire is slow, so that a rank ends while writes to it and from it are on their way.
class Ending : public ClusterTest {
 protected:
  void SetUp() override {
    if (on_gpu()) GTEST_SKIP() << "in one CUDA context, freeing memory waits for the other ranks";
    ClusterTest::SetUp();
  }

  static void dawdle() { std::this_thread::sleep_for(std::chrono::milliseconds(30)); }

  const RoutingSpec routing{.tokens = {6, 9, 7, 5}, .topk = 3, .ranks_per_node = 2};
};

INSTANTIATE_TEST_SUITE_P(
    , Ending,
    testing::Values(Cluster{.nodes = 2, .node_size = 2, .jitter = 5000},
                    Cluster{.nodes = 2, .node_size = 2, .topology = kRails, .jitter = 5000},
                    Cluster{2, 2, kMesh, Link::kTcp}, Cluster{2, 2, kRails, Link::kTcp}),
    testing::PrintToStringParamName());

TEST_P(Ending, RightAfterAThroughputCallFailsNoPeer) {
  const RoundCase reference(routing);
  for (const bool combines : {false, true}) {
    run_ranks(4, [&](Rank& rank) {
      Round round =
          Round::prepare(rank, reference, rank.index() < 2 ? Place::kHeap : Place::kOrdinary);
      round.plan.run();
      round.dispatch.run(round.plan.handle);
      if (combines) round.combine.run(round.plan.handle);
      rank.disconnect();
      round.dispatch.verify();
      if (combines) round.combine.verify();
    });
  }
}

TEST_P(Ending, BeforeAPeerHasReceivedFailsNoPeer) {
  const LowLatencyCase reference(routing);
  for (const bool combines : {false, true}) {
    run_ranks(reference, [&](Rank& rank) {
      const auto round = LowLatencyRound::prepare(rank, reference);
      if (combines) round.dispatch.run();
      const Ticket ticket =
          combines ? round.combine.send(round.dispatch.handle) : round.dispatch.send();
      // Rank 1 receives when all others have gone, since a rank that leaves counts as arrived.
      if (rank.index() == 1) rank.barrier();
      receive(rank, ticket);
      rank.disconnect();
      round.dispatch.verify();
      if (combines) round.combine.verify();
    });
  }
}

TEST_P(Ending, RightAfterARefusalStillGivesItsReason) {
  const RoundCase throughput(routing);
  const LowLatencyCase decode(routing);
  for (const bool plans : {false, true}) {
    run_ranks(decode, [&](Rank& rank) {
      Round other = Round::prepare(rank, throughput);
      const auto round = LowLatencyRound::prepare(rank, decode);
      if (rank.index() == 1) {
        rank.communicator().refuse("shutting down", rank.launch());
      } else {
        if (rank.index() == 2) dawdle();
        expect_failure(rank, {ErrorCode::kInvalidArgument, 1, {"shutting down"}},
                       [&] { plans ? other.plan.run() : round.dispatch.run(); });
      }
      rank.disconnect();
    });
  }
}

TEST_P(Ending, WaitsForNoPeerThatHasGone) {
  run_ranks(4, [&](Rank& rank) {
    // Rank 0 goes without a call, and the others then write to it.
    if (rank.index() != 0) {
      rank.barrier();
      rank.communicator().refuse("nothing to do", rank.launch());
    }
    const auto start = std::chrono::steady_clock::now();
    rank.disconnect();
    EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::seconds(10));
  });
}

}  // namespace
}  // namespace shuttle::test
