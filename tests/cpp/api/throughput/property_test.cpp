// Random sequences of calls of random shapes, each compared with the reference.
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <iterator>
#include <thread>
#include <utility>
#include <variant>

#include "support/calls.hpp"
#include "support/cluster.hpp"
#include "support/random.hpp"
#include "support/values.hpp"
#include "support/wire_formats.hpp"

namespace shuttle::test {
namespace {

constexpr int kMaxBytesPerCall = 1 << 20;  // Over all ranks; it keeps the reference quick.

RoutingSpec random_routing(Random& random, const Cluster& cluster) {
  const int ranks = cluster.ranks();
  RoutingSpec spec;
  spec.ranks_per_node = cluster.node_size;
  const int most_tokens = random.pick({8, 100, 400, 2400}) / ranks + 1;
  for (int rank = 0; rank < ranks; ++rank) {
    spec.tokens.push_back(random.percent(20) ? 0 : random.between(1, most_tokens));
  }
  spec.experts = random.pick({random.between(1, 12), 2 * ranks, random.between(13, 300),
                              random.pick({kMaxExperts - 1, kMaxExperts})});
  spec.topk = random.pick({1, 2, 8, random.between(3, kMaxTopK), kMaxTopK});
  spec.id_type = random.pick({Type::kInt32, Type::kInt64});
  spec.order = random.pick({Order::kRankMajor, Order::kExpertMajor});
  if (spec.expert_major()) {
    spec.alignment = spec.experts > 64 ? random.pick({1, 3}) : random.pick({1, 5, 16, 128});
  } else {
    spec.route_by = random.pick({RouteBy::kIds, RouteBy::kLayout, RouteBy::kOwnMask});
  }
  if (random.percent(40)) spec.spare_rows = random.pick({0, 1, 37});
  spec.none_percent = random.pick({0, 0, 10, 10, 60, 95});
  spec.hot_percent = random.pick({0, 20, 90});
  spec.seed = random.bits();
  if (random.percent(35)) {
    spec.room_percent.resize(ranks);
    const int dropping = random.pick({30, 100});
    for (std::optional<int>& room : spec.room_percent) {
      if (random.percent(dropping)) room = random.pick({0, random.between(1, 99), 90, 100, 130});
    }
  }
  return spec;
}

/// A size for one token's share of an array: from one unit to several pieces of 14 KiB.
int random_units(Random& random, const RoutingCase& routing, int unit_bytes) {
  std::int64_t rows = 1;
  for (const RankRouting& rank : routing.ranks) rows += rank.rows_held;
  for (const int tokens : routing.spec.tokens) rows += tokens;
  const int affordable = std::max(static_cast<int>(kMaxBytesPerCall / rows), unit_bytes);
  const int most = std::min(random.pick({16, 256, 4096, 48'000, 48'000}), affordable);
  return random.between(1, std::max(most / unit_bytes, 1));
}

DispatchSpec random_quantized(Random& random, const RoutingCase& routing) {
  const Quantization format = random_quantization(random);
  const int unit = hidden_multiple(format);
  return {.hidden = random_units(random, routing, unit * size_of(Type::kBFloat16)) * unit,
          .quantization = format};
}

DispatchSpec random_unquantized(Random& random, const RoutingCase& routing, bool for_factors) {
  DispatchSpec spec;
  spec.type = for_factors
                  ? random.pick({Type::kBFloat16, Type::kFloat16, Type::kFloat32})
                  : random.pick({Type::kBFloat16, Type::kFloat16, Type::kFloat32, Type::kFloat8E4M3,
                                 Type::kFloat8E5M2, Type::kInt32, Type::kInt64, Type::kByte});
  spec.hidden = random_units(random, routing, kRowAlignment) * kRowAlignment / size_of(spec.type);
  if (random.percent(50)) {
    const Type type = random.pick({Type::kFloat32, Type::kInt32, Type::kBFloat16, Type::kByte});
    spec.scales = {.type = type,
                   .columns = random.pick({1, 16, random_units(random, routing, size_of(type))}),
                   .column_major = random.percent(40),
                   .step = random.pick({1, 1, 1, 3}),
                   .padding = random.pick({0, 0, 1, 4})};
  }
  return spec;
}

DispatchSpec random_dispatch(Random& random, const RoutingCase& routing) {
  const bool quantized = random.percent(25);
  const bool factors = !quantized && random.percent(30);
  DispatchSpec spec =
      quantized ? random_quantized(random, routing) : random_unquantized(random, routing, factors);
  spec.outputs.resize(routing.spec.ranks());
  for (OutputSpec& output : spec.outputs) {
    output.factors = factors && random.percent(75);
    output.gradients = random.percent(75);
    if (random.percent(35)) output.column_padding = random.pick({0, 1, 4});
    output.clear_spare_rows = random.percent(50);
  }
  spec.ids = random.percent(70);
  spec.weights = (spec.ids || routing.spec.expert_major()) && random.percent(70);
  spec.sources = random.percent(70);
  spec.seed = random.bits();
  return spec;
}

CombineSpec random_combine(Random& random, const RoutingCase& routing) {
  const Type type = random.pick({Type::kBFloat16, Type::kFloat16, Type::kFloat32});
  using enum PartialSums;
  const bool within_topk = routing.spec.route_by != RouteBy::kOwnMask;
  return {.hidden = random_units(random, routing, kRowAlignment) * kRowAlignment / size_of(type),
          .type = type,
          .weights = random.percent(50),
          .first_bias = random.percent(40),
          .second_bias = random.percent(40),
          .seed = random.bits(),
          .by_slot = random.percent(50),
          .factors = random.percent(40),
          .partial_sums = within_topk ? random.pick({kAll, kAll, kInRanks, kNone, kNone}) : kAll};
}

/// The calls that every rank makes. A step without a case plans its routing.
struct Script {
  struct Step {
    int routing;
    std::variant<std::monostate, DispatchCase, CombineCase> reference;
  };

  std::vector<RoutingCase> routings;
  std::vector<Step> steps;
};

/// Each routing is planned, dispatched, combined, and then used again, interleaved with the others.
Script random_script(Random& random, const Cluster& cluster, int routings) {
  constexpr int kStepsPerRouting = 5;
  Script script;
  for (int i = 0; i < routings; ++i) script.routings.emplace_back(random_routing(random, cluster));
  std::vector<int> taken(routings);
  while (static_cast<int>(script.steps.size()) < routings * kStepsPerRouting) {
    const int chosen = random.between(0, routings - 1);
    const RoutingCase& routing = script.routings[chosen];
    const int step = taken[chosen]++;
    if (step == 0) {
      script.steps.push_back({chosen, {}});
    } else if (step == 1 || (step > 2 && random.percent(50))) {
      script.steps.push_back({chosen, DispatchCase(routing, random_dispatch(random, routing))});
    } else {
      script.steps.push_back({chosen, CombineCase(routing, random_combine(random, routing))});
    }
  }
  return script;
}

struct Action {
  std::function<void()> run;
  std::function<void()> verify;
};

Action prepare(Rank& rank, const Script& script, const Script::Step& step, PlanCall& plan,
               Random& random) {
  const RoutingCase& routing = script.routings[step.routing];
  const auto place = [&](int heap) {
    return random.percent(heap) ? Place::kHeap : Place::kOrdinary;
  };
  const auto by_handle = [&plan](const auto& call) {
    return Action{[call, &plan] { call.run(plan.handle); }, [call] { call.verify(); }};
  };
  if (const auto* dispatch = std::get_if<DispatchCase>(&step.reference)) {
    const Place x_place = place(70);
    return by_handle(DispatchCall(rank, routing, *dispatch, x_place, place(85)));
  }
  if (const auto* combine = std::get_if<CombineCase>(&step.reference)) {
    return by_handle(CombineCall(rank, routing, *combine, place(60)));
  }
  return {[&plan] { plan.run(); }, [&plan] { plan.verify(); }};
}

/// `random` makes the choices on which ranks need not agree.
void perform(Rank& rank, const Script& script, Options options, Random random) {
  options.heap_bytes = random.pick<std::size_t>({0, kMiB / 4, 16 * kMiB, 16 * kMiB, 16 * kMiB});
  rank.connect(options);
  std::vector<PlanCall> plans;
  plans.reserve(script.routings.size());
  for (const RoutingCase& routing : script.routings) plans.emplace_back(rank, routing);
  std::vector<Action> actions;
  actions.reserve(script.steps.size());
  for (const Script::Step& step : script.steps) {
    actions.push_back(prepare(rank, script, step, plans[step.routing], random));
  }
  rank.barrier();

  // A result that is checked at once must be complete; one that is checked last must have lasted.
  std::vector<std::size_t> postponed;
  const auto verify = [&](std::size_t step) {
    SCOPED_TRACE("step " + std::to_string(step));
    actions[step].verify();
  };
  for (std::size_t step = 0; step < actions.size(); ++step) {
    if (random.percent(10)) {
      std::this_thread::sleep_for(std::chrono::microseconds(random.between(1, 3000)));
    }
    rank.set_sms(random.between(1, 4));
    actions[step].run();
    if (random.percent(40)) {
      verify(step);
    } else {
      postponed.push_back(step);
    }
  }
  rank.communicator().synchronize();
  for (const std::size_t step : postponed) verify(step);
}

using Property = ClusterTest;

TEST_P(Property, CallsMatchTheReference) {
  const Cluster& cluster = GetParam();
  Random random(cluster.seed);
  const int routings = (cluster.nodes == 1 ? 4 : 2) - (cluster.ranks() > 16 ? 1 : 0);
  const Script script = random_script(random, cluster, routings);
  std::optional<ScopedVariable> vector_path;
  if (random.percent(30)) vector_path.emplace("SHUTTLE_VECTOR_COPY", "1");
  const Options options = test_options();
  const std::uint64_t private_seed = random.bits();
  run_unconnected(cluster.ranks(), [&](Rank& rank) {
    perform(rank, script, options, Random(private_seed + rank.index()));
  });
}

std::vector<Cluster> clusters() {
  std::vector<Cluster> all = single_nodes(kSanitized ? 8 : 32);
  std::ranges::copy(wired_clusters(kSanitized ? 6 : 22), std::back_inserter(all));
  std::ranges::copy(large_and_tcp_clusters(), std::back_inserter(all));
  return all;
}

INSTANTIATE_TEST_SUITE_P(, Property, testing::ValuesIn(clusters()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace shuttle::test
