// Balance plans, the fetch of their replicas' weights and the return of those weights' gradients.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "support/balance_calls.hpp"
#include "support/cluster.hpp"

namespace shuttle::test {
namespace {

constexpr std::int64_t kNeverPays = INT32_MAX - 1;  // As `min_rows`.
constexpr int kTwoPiecesAndMore = 30'000;           // In bytes.

struct BalanceRoundCase {
  explicit BalanceRoundCase(const BalanceSpec& spec, Type ids = Type::kInt64,
                            const ExpertShape& shape = {.elements = 24})
      : plan(spec), id_type(ids), experts(plan, shape) {}

  BalanceCase plan;
  Type id_type;
  ExpertCase experts;
};

struct BalanceRound {
  /// Collective, as it allocates between barriers.
  static BalanceRound prepare(Rank& rank, const BalanceRoundCase& reference,
                              Place place = Place::kHeap) {
    rank.barrier();
    const BalanceRound round{{rank, reference.plan, reference.id_type, place},
                             {rank, reference.experts, place}};
    rank.barrier();
    return round;
  }

  void run_and_verify() {
    plan.run();
    transfers.fetch(plan.balance);
    transfers.return_gradients(plan.balance);
    plan.verify();
    transfers.verify();
  }

  BalanceCall plan;
  ExpertCalls transfers;
};

std::int64_t bound_of(const BalanceSpec& spec) {
  return balanced_rows({spec.ranks(), spec.ranks_per_node, std::ranges::max(spec.tokens), spec.topk,
                        spec.experts, spec.replicas, spec.alignment});
}

/// What holds of any plan, whichever replicas it chooses.
void expect_sound(const BalanceCase& plan) {
  const BalanceSpec& spec = plan.spec;
  int strays = 0;
  for (int source = 0; source < spec.ranks(); ++source) {
    for (std::size_t entry = 0; entry < plan.ids[source].size(); ++entry) {
      const auto id = static_cast<int>(plan.physical_ids[source][entry]);
      const int rank = id / spec.ids_per_rank();
      const int local = id % spec.ids_per_rank();
      const int first = (rank * spec.experts + spec.ranks() - 1) / spec.ranks();
      const int expert = local < spec.first_slot()
                             ? first + local
                             : plan.expert_in(rank, local - spec.first_slot());
      strays += expert == plan.ids[source][entry] ? 0 : 1;
    }
  }
  EXPECT_EQ(strays, 0) << "rows go to a copy of another expert";
  for (int first = 0; first < spec.ranks(); first += spec.ranks_per_node) {
    const auto before = std::span(plan.rows_before).subspan(first, spec.ranks_per_node);
    const auto after = std::span(plan.rows_after).subspan(first, spec.ranks_per_node);
    EXPECT_EQ(std::reduce(after.begin(), after.end()), std::reduce(before.begin(), before.end()));
    EXPECT_LE(std::ranges::max(after), std::ranges::max(before));
  }
  if (spec.max_rows == bound_of(spec)) {
    EXPECT_LE(std::ranges::max(plan.rows_after), bound_of(spec));
  }
}

BalanceSpec small_balance_spec(Random& random, const Cluster& cluster) {
  const int ranks = cluster.ranks();
  BalanceSpec spec{.tokens = std::vector<int>(ranks), .ranks_per_node = cluster.node_size};
  const int most_tokens = random.pick({2, 40, 150});
  const int empty_percent = random.pick({0, 0, 40});
  for (int& tokens : spec.tokens) {
    const int least = empty_percent == 0 ? most_tokens : 1;
    tokens = random.percent(empty_percent) ? 0 : random.between(least, most_tokens);
  }
  spec.experts = random.pick(
      {random.between(1, ranks), ranks, 4 * ranks, random.between(ranks, 6 * ranks), 35 * ranks});
  spec.topk = random.pick({1, 2, 3, 8});
  spec.replicas = random.pick({1, 1, 2, 3, spec.first_slot()});
  spec.alignment = random.pick({1, 1, 3, 8, 128});
  spec.min_rows = random.pick<std::int64_t>({0, 0, 0, most_tokens, kNeverPays});
  if (spec.min_rows == kNeverPays || random.percent(20)) spec.max_rows = bound_of(spec);
  spec.draw_skew(random);
  return spec;
}

/// A block marks its run of tokens in chunks: of 32 with the most experts, and of 512 with few.
BalanceSpec large_balance_spec(Random& random, const Cluster& cluster) {
  BalanceSpec spec = small_balance_spec(random, cluster);
  const int most_per_rank = kMaxExperts / cluster.ranks();
  const int kind = cluster.seed % 3;
  if (kind == 0) {
    spec.replicas = random.between(1, 40);
    spec.experts = (most_per_rank - spec.replicas) * cluster.ranks() - random.between(0, 1);
  } else {
    spec.experts = std::min(spec.experts, 64);
    spec.replicas = kind == 1 ? 2 : most_per_rank - spec.first_slot();
  }
  spec.tokens[random.between(0, cluster.ranks() - 1)] = kind == 1 ? 8'800 : 1'100;
  spec.topk = kind == 1 ? 2 : random.pick({2, 8, kMaxTopK});
  spec.min_rows = 0;
  if (spec.max_rows) spec.max_rows = bound_of(spec);
  spec.draw_skew(random);
  spec.hot_percent = std::max(spec.hot_percent, 30);
  return spec;
}

BalanceRoundCase balance_round_case(Random& random, const BalanceSpec& spec) {
  const Type type = random.pick({Type::kBFloat16, Type::kFloat16, Type::kFloat32});
  const bool few = spec.ids_per_rank() * spec.ranks() <= 32;
  const int bytes = few ? random.pick({16, 1'040, kTwoPiecesAndMore}) : random.pick({16, 48});
  return BalanceRoundCase(spec, random.pick({Type::kInt32, Type::kInt64}),
                          {bytes / (type == Type::kFloat32 ? 4 : 2), type});
}

using BalanceProperty = ClusterTest;

TEST_P(BalanceProperty, CallsMatchTheReference) {
  const Cluster& cluster = GetParam();
  Random random(cluster.seed);
  std::vector<BalanceRoundCase> cases;
  cases.push_back(balance_round_case(random, large_balance_spec(random, cluster)));
  while (cases.size() < (kSanitized ? 3 : 7))
    cases.push_back(balance_round_case(random, small_balance_spec(random, cluster)));
  for (const BalanceRoundCase& reference : cases) expect_sound(reference.plan);

  const ScopedVariable path("SHUTTLE_VECTOR_COPY", random.percent(30) ? "1" : "0");
  const std::uint64_t private_seed = random.bits();
  run_ranks(cluster.ranks(), [&](Rank& rank) {
    Random own(private_seed + rank.index());  // For the choices on which ranks need not agree.
    std::vector<BalanceRound> rounds;
    for (const BalanceRoundCase& reference : cases) {
      const Place place = own.percent(65) ? Place::kHeap : Place::kOrdinary;
      rounds.push_back(BalanceRound::prepare(rank, reference, place));
    }
    // All plans come first, since each must outlast the later ones.
    for (BalanceRound& round : rounds) {
      rank.set_sms(own.between(1, 4));
      round.plan.run();
    }
    for (std::size_t i = 0; i < rounds.size(); ++i) {
      SCOPED_TRACE("case " + std::to_string(i));
      const BalanceRound& round = rounds[i];
      rank.set_sms(own.between(1, 4));
      round.transfers.fetch(round.plan.balance);
      round.plan.expect_rows_of_a_dispatch();
      round.transfers.return_gradients(round.plan.balance);
      round.plan.verify();
      round.transfers.verify();
    }
  });
}

std::vector<Cluster> balance_clusters() {
  std::vector<Cluster> all = single_nodes(kSanitized ? 4 : 8);
  for (const Cluster& cluster : wired_clusters(kSanitized ? 2 : 11)) {
    if (cluster.ranks() <= 8 && cluster.nodes <= 4) all.push_back(cluster);
  }
  // More ranks than a warp has threads.
  if (!kSanitized) all.push_back({.node_size = 33, .seed = 33});
  return all;
}

INSTANTIATE_TEST_SUITE_P(, BalanceProperty, testing::ValuesIn(balance_clusters()),
                         testing::PrintToStringParamName());

void check_balance(const BalanceRoundCase& reference, Place place = Place::kHeap) {
  expect_sound(reference.plan);
  run_ranks(reference.plan.spec.ranks(),
            [&](Rank& rank) { BalanceRound::prepare(rank, reference, place).run_and_verify(); });
}

/// Every token of four ranks chooses expert 0 alone.
BalanceSpec one_hot_expert() {
  return {
      .tokens = {10, 10, 10, 10}, .topk = 1, .replicas = 1, .hot_percent = 100, .hot_experts = 1};
}

TEST(BalancePlan, SpreadsOneExpertOverTheNodeFromItsLastRows) {
  const BalanceRoundCase reference(one_hot_expert());
  EXPECT_EQ(reference.plan.slot_experts, (std::vector<std::int32_t>{-1, 0, 0, 0}));
  EXPECT_EQ(reference.plan.rows_after, (std::vector<std::int64_t>{10, 10, 10, 10}));
  const std::vector<std::int64_t> physical_ids{0, 11, 8, 5};
  for (int rank = 0; rank < 4; ++rank)
    EXPECT_EQ(reference.plan.physical_ids[rank], std::vector(10, physical_ids[rank]));
  check_balance(reference);
}

TEST(BalancePlan, MakesOnlyReplicasThatPayUnlessARankIsBeyondMaxRows) {
  const auto check = [](std::int64_t min_rows, std::optional<std::int64_t> max_rows, int fullest) {
    BalanceSpec spec = one_hot_expert();
    spec.min_rows = min_rows;
    spec.max_rows = max_rows;
    const BalanceRoundCase reference(spec);
    EXPECT_EQ(reference.plan.rows_after[0], fullest);
    check_balance(reference);
  };
  check(10, {}, 10);
  check(11, {}, 40);
  check(11, 40, 40);
  check(11, 39, 10);
}

/// One rank's experts share all rows equally, so a slot takes as few as it can.
TEST(BalancePlan, StaysWithinBalancedRowsWithTooFewSlots) {
  for (const int alignment : {1, 16}) {
    BalanceSpec spec{.tokens = {300, 300, 300, 300},
                     .experts = 32,
                     .topk = 1,
                     .replicas = 1,
                     .alignment = alignment,
                     .min_rows = kNeverPays,
                     .hot_percent = 100,
                     .hot_experts = 8};
    spec.max_rows = bound_of(spec);
    const BalanceRoundCase reference(spec);
    EXPECT_GT(reference.plan.rows_before[0], spec.max_rows);
    check_balance(reference);
  }
}

TEST(BalancePlan, BalancedRowsAreTheMeanWithASlotForEachExpert) {
  EXPECT_EQ(balanced_rows({8, 8, 4096, 8, 256, 32}), 4096 * 8);
}

TEST(BalancePlan, NeedsNeitherTheRanksRowsNorTheOwnersGradients) {
  BalanceRoundCase reference(one_hot_expert());
  reference.experts = ExpertCase(reference.plan, {.elements = 8}, /*with_own_gradients=*/false);
  run_ranks(4, [&](Rank& rank) {
    BalanceRound round = BalanceRound::prepare(rank, reference);
    round.plan.output.rows_before = round.plan.output.rows_after = nullptr;
    round.run_and_verify();
  });
}

void check_balance_kernels(const std::vector<int>& tokens) {
  const BalanceSpec spec{.tokens = tokens, .experts = 7, .topk = 3, .hot_experts = 3};
  check_balance(BalanceRoundCase(spec, Type::kInt32, {kTwoPiecesAndMore / 2}), Place::kExact);
  check_balance(BalanceRoundCase(spec), Place::kHeap);
}

TEST(Memcheck, BalanceOnOneRank) { check_balance_kernels({45}); }
TEST(Memcheck, BalanceOnThreeRanks) { check_balance_kernels({45, 0, 7}); }

using BalanceMistakes = std::vector<std::pair<std::string, void (*)(BalanceRound&)>>;

/// Rank 1 never enters the `call`, so an error that waited for a peer would be a timeout instead.
void expect_balance_refused(void (*call)(BalanceRound&), const BalanceMistakes& mistakes) {
  const BalanceRoundCase reference({.tokens = {5, 5}});
  run_ranks(2, [&](Rank& rank) {
    BalanceRound sound = BalanceRound::prepare(rank, reference);
    sound.run_and_verify();
    if (rank.index() == 1) return;
    for (const auto& [phrase, make] : mistakes) {
      BalanceRound round = sound;
      make(round);
      expect_error({ErrorCode::kInvalidArgument, 0, {phrase}}, [&] { call(round); });
    }
    sound.plan.verify();  // A refused call writes nothing.
    sound.transfers.verify();
  });
}

template <typename T>
void shift(T*& pointer, int bytes) {
  pointer = reinterpret_cast<T*>(const_cast<char*>(reinterpret_cast<const char*>(pointer)) + bytes);
}

TEST(Arguments, OfABalancePlan) {
  expect_balance_refused(
      [](BalanceRound& round) { round.plan.run(); },
      {{"tokens is -1", [](BalanceRound& round) { round.plan.input.tokens = -1; }},
       {"experts is 0", [](BalanceRound& round) { round.plan.input.experts = 0; }},
       {"replicas is 0", [](BalanceRound& round) { round.plan.input.replicas = 0; }},
       {"more than 4096 in all", [](BalanceRound& round) { round.plan.input.replicas = 2045; }},
       {"alignment is 0", [](BalanceRound& round) { round.plan.input.alignment = 0; }},
       {"min_rows is -1", [](BalanceRound& round) { round.plan.input.min_rows = -1; }},
       {"max_rows is -1", [](BalanceRound& round) { round.plan.input.max_rows = -1; }},
       {"top-k is 0", [](BalanceRound& round) { round.plan.input.ids.topk = 0; }},
       {"ids are float32", [](BalanceRound& round) { round.plan.input.ids.type = Type::kFloat32; }},
       {"expert ids is null", [](BalanceRound& round) { round.plan.input.ids.data = nullptr; }},
       {"memory is null", [](BalanceRound& round) { round.plan.memory = nullptr; }},
       {"align it to 16", [](BalanceRound& round) { shift(round.plan.memory, 8); }},
       {"output for ids is null", [](BalanceRound& round) { round.plan.output.ids = nullptr; }},
       {"experts is null", [](BalanceRound& round) { round.plan.output.experts = nullptr; }},
       {"align it to 8", [](BalanceRound& round) { shift(round.plan.output.rows_after, 4); }}});
}

TEST(Arguments, OfAFetchOfWeights) {
  expect_balance_refused(
      [](BalanceRound& round) { round.transfers.fetch(round.plan.balance); },
      {{"in an expert is 0", [](BalanceRound& round) { round.transfers.shape.elements = 0; }},
       {"has 14 bytes", [](BalanceRound& round) { round.transfers.shape.elements = 7; }},
       {"experts is null", [](BalanceRound& round) { round.transfers.weights = nullptr; }},
       {"align it to 16", [](BalanceRound& round) { shift(round.transfers.weights, 8); }},
       {"slots is null", [](BalanceRound& round) { round.transfers.slots = nullptr; }},
       {"memory is null", [](BalanceRound& round) { round.plan.balance.memory = nullptr; }}});
}

TEST(Arguments, OfAReturnOfGradients) {
  expect_balance_refused(
      [](BalanceRound& round) { round.transfers.return_gradients(round.plan.balance); },
      {{"cannot be summed", [](BalanceRound& round) { round.transfers.shape = {16, Type::kByte}; }},
       {"gradients is null",
        [](BalanceRound& round) { round.transfers.gradients.slots = nullptr; }},
       {"own gradients is at",
        [](BalanceRound& round) { shift(round.transfers.gradients.own, 8); }},
       {"is null", [](BalanceRound& round) { round.transfers.sums = nullptr; }}});
}

TEST(Arguments, OfBalancedRows) {
  const std::vector<std::pair<std::string, BalanceShape>> shapes{
      {"ranks is 0", {0, 1, 16, 2, 8, 1}},          {"ranks_per_node is 3", {4, 3, 16, 2, 8, 1}},
      {"ranks_per_node is 0", {4, 0, 16, 2, 8, 1}}, {"max_tokens is -1", {4, 4, -1, 2, 8, 1}},
      {"top-k is 0", {4, 4, 16, 0, 8, 1}},          {"experts is 0", {4, 4, 16, 2, 0, 1}},
      {"replicas is 0", {4, 4, 16, 2, 8, 0}},       {"alignment is 0", {4, 4, 16, 2, 8, 1, 0}}};
  for (const auto& shape : shapes) {
    expect_error({ErrorCode::kInvalidArgument, -1, {shape.first}},
                 [&] { balanced_rows(shape.second); });
  }
}

class BalanceFailure : public ClusterTest {
 protected:
  static BalanceSpec spec() { return {{6, 70, 7, 5}, GetParam().node_size}; }
};

INSTANTIATE_TEST_SUITE_P(, BalanceFailure,
                         testing::Values(Cluster{}, Cluster{2, 2, Topology::kRails}),
                         testing::PrintToStringParamName());

TEST_P(BalanceFailure, MismatchNamesTheSettingAndPoisonsTheOutputs) {
  const std::vector<int> tokens = spec().tokens;
  const std::vector<std::pair<std::string, BalanceSpec>> changes{
      {"number of experts is 9 on rank 2 but 8", {.tokens = tokens, .experts = 9}},
      {"number of replicas is 3 on rank 2 but 2", {.tokens = tokens, .replicas = 3}},
      {"alignment is 4 on rank 2 but 1", {.tokens = tokens, .alignment = 4}},
      {"min_rows argument is 5 on rank 2 but 0", {.tokens = tokens, .min_rows = 5}},
      {"max_rows argument is 0 on rank 2 but absent", {.tokens = tokens, .max_rows = 0}}};
  const BalanceRoundCase usual(spec());
  for (const auto& change : changes) {
    const BalanceRoundCase odd(change.second);
    run_ranks(4, [&](Rank& rank) {
      BalanceRound round = BalanceRound::prepare(rank, rank.index() == 2 ? odd : usual);
      expect_failure(rank, {ErrorCode::kMismatch, 2, {change.first}}, [&] { round.plan.run(); });
      round.plan.expect_poisoned();
    });
  }
}

TEST_P(BalanceFailure, BadIdNamesItsTokenAndPoisonsTheOutputs) {
  for (const std::int64_t id : {std::int64_t{8}, std::int64_t{-2}, (std::int64_t{1} << 32) + 1}) {
    BalanceRoundCase reference(spec());
    reference.plan.ids[1][2 * 35 + 1] = id;
    reference.plan.ids[1].back() = 99;  // Only the first is reported.
    const ExpectedError error{ErrorCode::kBadExpertId,
                              1,
                              {"token 35 of rank 1", "id " + std::to_string(id) + " in slot 1"}};
    run_ranks(4, [&](Rank& rank) {
      BalanceRound round = BalanceRound::prepare(rank, reference);
      expect_failure(rank, error, [&] { round.plan.run(); });
      round.plan.expect_poisoned();
    });
  }
}

TEST_P(BalanceFailure, FetchByAnotherPlanPoisonsTheSlots) {
  const BalanceRoundCase reference(spec());
  run_ranks(4, [&](Rank& rank) {
    BalanceRound first = BalanceRound::prepare(rank, reference);
    BalanceRound second = BalanceRound::prepare(rank, reference);
    first.plan.run();
    second.plan.run();
    expect_failure(rank, {ErrorCode::kMismatch, 3, {"rank 3"}}, [&] {
      first.transfers.fetch((rank.index() == 3 ? second : first).plan.balance);
    });
    first.transfers.expect_poisoned_slots();
  });
}

}  // namespace
}  // namespace shuttle::test
