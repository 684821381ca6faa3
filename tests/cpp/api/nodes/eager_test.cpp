// Eager delivery, in which a flag in the last 16 bytes of each 4096-byte packet stands for the
// signal. A flag holds the call's epoch twice, and low-latency calls count their epochs from 1.
#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "support/cluster.hpp"
#include "support/low_latency_calls.hpp"
#include "support/random.hpp"

namespace shuttle::test {
namespace {

constexpr int kRanks = 4;
constexpr int kMaxCallTokens = 3;
constexpr int kMaxCallTopK = 3;
constexpr int kMaxCallHidden = 4352;  // Three packets of bfloat16.

/// A dispatch, and its combine once or twice. The latter swaps the staging buffers that the two
/// calls use.
struct Iteration {
  LowLatencyCase reference;
  int combines = 1;
};

/// Is given the epoch of the iteration's dispatch.
using DrawIteration = std::function<Iteration(std::uint64_t epoch)>;

void perform(Rank& rank, const std::vector<Iteration>& batch) {
  std::vector<LowLatencyRound> rounds;
  rounds.reserve(batch.size());
  for (const auto& [reference, combines] : batch) {
    rounds.push_back({{rank, reference.routing, reference.dispatch},
                      {rank, reference.routing, reference.combine}});
  }
  rank.barrier();
  for (std::size_t i = 0; i < batch.size(); ++i) {
    rounds[i].dispatch.run();
    for (int n = 0; n < batch[i].combines; ++n) rounds[i].combine.run(rounds[i].dispatch.handle);
  }
  rank.communicator().synchronize();
  for (const LowLatencyRound& round : rounds) round.verify();
}

struct Series {
  int rounds;
  int rounds_per_batch = 20;  // Between batches, ranks synchronise, compare and free their memory.
  int ranks = kRanks;
};

/// Runs rounds on one communicator and compares every byte.
void check_rounds(const Series& series, const DrawIteration& draw,
                  Options options = test_options()) {
  options.staging_bytes =
      staging_bytes({series.ranks, kMaxCallTokens, kMaxCallHidden, kMaxCallTopK});
  std::vector<Iteration> batch;
  std::uint64_t epoch = 1;
  const auto body = [&](Rank& rank) {
    rank.set_sms(1);
    for (int first = 0; first < series.rounds; first += series.rounds_per_batch) {
      SCOPED_TRACE("from round " + std::to_string(first));
      if (rank.index() == 0) batch.clear();
      while (rank.index() == 0 && std::ssize(batch) < series.rounds_per_batch) {
        batch.push_back(draw(epoch));
        epoch += 1 + batch.back().combines;
      }
      rank.barrier();
      perform(rank, batch);
      rank.free_memory();
    }
  };
  run_ranks(series.ranks, body, options);
}

RoutingSpec random_routing(Random& random) {
  RoutingSpec spec{.tokens = {},
                   .experts = random.between(2, 6),
                   .topk = random.between(1, kMaxCallTopK),
                   .none_percent = random.pick({0, 30}),
                   .seed = random.bits()};
  const int most = random.between(1, kMaxCallTokens);
  while (spec.ranks() < kRanks) spec.tokens.push_back(random.between(0, most));
  return spec;
}

int random_hidden(Random& random, int unit) {
  return unit * random.between(1, random.pick({256, 256, 2176, kMaxCallHidden}) / unit);
}

/// Fills rows with the flags of this call and later ones, above all the next to use the same
/// staging buffer.
void fill_with_flags(Bytes& rows, std::uint64_t epoch, Random& random) {
  std::vector<std::uint64_t> words;
  while (words.size() * sizeof(epoch) < rows.size()) {
    words.insert(words.end(), 2, epoch + random.pick({4, 4, 8, random.between(0, 16)}));
  }
  rows = to_bytes(words);
}

using Eager = ClusterTest;

INSTANTIATE_TEST_SUITE_P(
    , Eager,
    testing::Values(Cluster{2, 2, Topology::kMesh, Link::kOrderedWire, /*eager=*/true},
                    Cluster{2, 2, Topology::kRails, Link::kOrderedWire, /*eager=*/true}),
    testing::PrintToStringParamName());

TEST_P(Eager, AThousandRoundsOfChangingShapesAreExact) {
  Random random(1);
  check_rounds({kSanitized ? 100 : 1000}, [&](std::uint64_t /*epoch*/) {
    const RoutingSpec routing = random_routing(random);
    LowLatencyDispatchSpec dispatch{.hidden = random_hidden(random, 8), .seed = random.bits()};
    if (random.percent(20)) {
      dispatch.hidden = random_hidden(random, 128);
      dispatch.quantization =
          random.pick({Quantization::kPlain, Quantization::kPowerOfTwo, Quantization::kUe8m0});
    }
    LowLatencyCombineSpec combine{
        .hidden = random_hidden(random, 8), .logfmt = random.percent(10), .seed = random.bits()};
    // Rows then arrive that the receive does not want.
    if (random.percent(50)) combine.id_type = Type::kInt32;
    return Iteration{LowLatencyCase(routing, dispatch, combine), random.pick({1, 1, 2})};
  });
}

TEST_P(Eager, PayloadsThatLookLikeFlagsCompleteNoLaterCall) {
  Random random(2);
  check_rounds({kSanitized ? 40 : 160}, [&](std::uint64_t epoch) {
    const RoutingSpec routing = random_routing(random);
    const int hidden = random_hidden(random, 8);
    LowLatencyCase reference(routing, {.hidden = hidden},
                             {.hidden = random_hidden(random, 16) / 2, .type = Type::kFloat32});
    for (auto& rank : reference.dispatch.ranks) fill_with_flags(rank.x, epoch, random);
    for (auto& rank : reference.combine.ranks) fill_with_flags(rank.rows, epoch + 1, random);
    reference.dispatch.solve(reference.routing);
    reference.combine.solve(reference.routing);
    return Iteration{std::move(reference), random.pick({1, 1, 2})};
  });
}

TEST_P(Eager, RowsThatNoIdWantsDisturbNoLaterCall) {
  Random random(3);
  check_rounds({20}, [&](std::uint64_t /*epoch*/) {
    const RoutingSpec routing = random_routing(random);
    LowLatencyCase reference(
        routing, {.seed = random.bits()},
        {.hidden = random_hidden(random, 8), .id_type = Type::kInt64, .seed = random.bits()});
    for (auto& rank : reference.combine.ranks) {
      if (random.percent(50)) std::ranges::fill(rank.ids, -1);
    }
    reference.combine.solve(reference.routing);
    return Iteration{std::move(reference), 2};
  });
}

/// One token goes to and fro, so that a call has few parts, which land far apart. Only its values
/// change, so that a torn list of rows is no worse than an empty one.
void check_one_token(Link link, int attempt) {
  // A busy machine sees a torn row only if it stays torn for long.
  const int jitter = 3000 * attempt;
  const ScopedCluster scope(
      {2, 1, Topology::kMesh, link, /*eager=*/true, /*seed=*/attempt, /*latency=*/0, jitter});
  Options options = test_options();
  if (link == Link::kLyingWire) options.timeout_seconds = 0.2 + 4e-6 * jitter;
  Random random(attempt);
  const auto draw = [&](std::uint64_t /*epoch*/) {
    return Iteration{LowLatencyCase(
        {.tokens = {1, 0}, .experts = 2, .topk = 1, .none_percent = 0, .only_to = 1},
        {.hidden = 2040, .seed = random.bits()}, {.hidden = 2040, .seed = random.bits()})};
  };
  check_rounds({.rounds = 4, .rounds_per_batch = 1, .ranks = 2}, draw, options);
}

TEST(EagerOnAWireThatSplitsPackets, FailsTheCheckThatAnOrderedWirePasses) {
  if (kThreadSanitizer) GTEST_SKIP() << "it reads bytes as they land, which is a data race";
  // A torn header can end a run with an error, which does not count: a wrong row must be found.
  for (int attempt = 1; attempt <= 100; ++attempt) {
    testing::TestPartResultArray failures;
    {
      using Reporter = testing::ScopedFakeTestPartResultReporter;
      const Reporter reporter(Reporter::INTERCEPT_ALL_THREADS, &failures);
      check_one_token(Link::kLyingWire, attempt);
    }
    for (int i = 0; i < failures.size(); ++i) {
      const std::string_view message = failures.GetTestPartResult(i).message();
      if (message.find(" x: byte ") == std::string_view::npos) continue;
      return check_one_token(Link::kOrderedWire, attempt);
    }
  }
  FAIL() << "no row was ever torn, so the tests of eager delivery may be unable to fail";
}

}  // namespace
}  // namespace shuttle::test
