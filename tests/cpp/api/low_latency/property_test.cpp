// Random sequences of low-latency calls, with throughput rounds among them. Ranks synchronise only
// in the calls, and each staging buffer is used many times, so ThreadSanitizer checks the protocol
// alone.
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <iterator>
#include <thread>

#include "support/cluster.hpp"
#include "support/low_latency_calls.hpp"
#include "support/random.hpp"
#include "support/values.hpp"
#include "support/wire_formats.hpp"

namespace shuttle::test {
namespace {

/// Over all ranks, in arrays that have room for the worst case; it keeps the reference quick.
constexpr int kMaxElementsPerCall = 1 << 19;

RoutingSpec random_routing(Random& random, const Cluster& cluster) {
  const int ranks = cluster.ranks();
  RoutingSpec spec;
  spec.ranks_per_node = cluster.node_size;
  const int most_tokens = random.pick({1, 16, 64, 300}) / ranks + 1;
  for (int rank = 0; rank < ranks; ++rank) {
    spec.tokens.push_back(random.percent(20) ? 0 : random.between(1, most_tokens));
  }
  spec.experts = random.pick({random.between(1, 12), ranks, 2 * ranks, random.between(13, 40)});
  spec.topk = random.pick({1, 2, 8, random.between(3, kMaxTopK)});
  spec.id_type = random.pick({Type::kInt32, Type::kInt64});
  spec.none_percent = random.pick({0, 0, 10, 10, 60, 95});
  spec.hot_percent = random.pick({0, 20, 90});
  spec.seed = random.bits();
  return spec;
}

int random_hidden(Random& random, const RoutingSpec& routing, int unit) {
  const int rows = routing.experts * routing.ranks() * (std::ranges::max(routing.tokens) + 1);
  const int most = std::min(random.pick({8, 256, 2560}), kMaxElementsPerCall / rows);
  return unit * random.between(1, std::max(most / unit, 1));
}

Type random_type(Random& random) {
  return random.pick({Type::kBFloat16, Type::kFloat16, Type::kFloat32});
}

LowLatencyCase random_case(Random& random, const Cluster& cluster) {
  const RoutingSpec routing = random_routing(random, cluster);
  LowLatencyDispatchSpec dispatch{.optional_outputs = random.percent(70), .seed = random.bits()};
  if (random.percent(50)) {
    using enum ScaleLayout;
    dispatch.quantization = random_quantization(random);
    dispatch.hidden = random_hidden(random, routing, hidden_multiple(dispatch.quantization));
    const ScaleLayout layout = random.pick({kColumnMajor, kRowMajor, kTiled});
    if (layout != kTiled || has_byte_scales(dispatch.quantization)) dispatch.scale_layout = layout;
    dispatch.prequantized_percent = random.pick({0, 0, 50, 100});
    dispatch.token_scales = random.percent(30);
  } else {
    dispatch.type = random_type(random);
    dispatch.hidden = random_hidden(random, routing, 8);
  }
  LowLatencyCombineSpec combine{.hidden = random_hidden(random, routing, 8),
                                .padding = random.pick({0, 0, 8, 24}),
                                .logfmt = random.percent(25),
                                .waits = random.percent(50),
                                .seed = random.bits()};
  combine.fp8 = !combine.logfmt && random.percent(25);
  if (combine.fp8) combine.hidden = random_hidden(random, routing, kGroup);
  if (!combine.logfmt && !combine.fp8) combine.type = random_type(random);
  if (random.percent(25)) combine.gate_block_rows = random.pick({0, 1, 3, 64});
  if (random.percent(50)) combine.id_type = random.pick({Type::kInt32, Type::kInt64});
  return LowLatencyCase(routing, dispatch, combine, random.pick({0, 0, 1}));
}

/// The calls that every rank makes.
struct Script {
  enum class Kind : std::uint8_t { kDispatch, kCombine, kThroughputRound };
  struct Step {
    Kind kind;
    int index;  // In `cases` or `rounds`.
  };

  std::vector<LowLatencyCase> cases;
  std::vector<RoundCase> rounds;
  std::vector<Step> steps;
};

/// Each case is dispatched and then combined once or twice, interleaved with the others.
Script random_script(Random& random, const Cluster& cluster, int cases) {
  using enum Script::Kind;
  Script script;
  std::vector<int> to_combine;
  while (std::ssize(script.cases) < cases || !to_combine.empty()) {
    if (random.percent(8)) {
      script.steps.push_back({kThroughputRound, static_cast<int>(script.rounds.size())});
      script.rounds.emplace_back(random_routing(random, cluster));
    }
    if (std::ssize(script.cases) < cases && (to_combine.empty() || random.percent(50))) {
      const int index = static_cast<int>(script.cases.size());
      script.cases.push_back(random_case(random, cluster));
      script.steps.push_back({kDispatch, index});
      to_combine.insert(to_combine.end(), random.pick({1, 1, 2}), index);
    } else {
      const auto next = to_combine.begin() + random.between(0, std::ssize(to_combine) - 1);
      script.steps.push_back({kCombine, *next});
      to_combine.erase(next);
    }
  }
  return script;
}

/// One rank's way through a script. It makes the choices on which ranks need not agree: whether a
/// call only sends, when it is received, and when the rank dawdles.
class Performer {
 public:
  Performer(Rank& rank, const Script& script, Random random)
      : rank_(rank), script_(script), random_(random) {
    for (const RoundCase& round : script.rounds) rounds_.push_back(Round::prepare(rank, round));
    for (const auto& [kind, index] : script.steps) {
      if (kind == Script::Kind::kThroughputRound) continue;
      const LowLatencyCase& reference = script.cases[index];
      const Place place = random_.pick({Place::kOrdinary, Place::kHeap});
      if (kind == Script::Kind::kDispatch) {
        dispatches_.emplace_back(rank, reference.routing, reference.dispatch, place);
      } else {
        combines_.emplace_back(rank, reference.routing, reference.combine, place);
      }
    }
    rank.barrier();
  }

  void perform() {
    auto combine = combines_.begin();
    for (const auto& [kind, index] : script_.steps) {
      receive_some();
      if (kind == Script::Kind::kThroughputRound) {
        rounds_[index].run_and_verify();
      } else if (kind == Script::Kind::kDispatch) {
        start(dispatches_[index]);
      } else {
        receive_if([&](const Pending& pending) { return pending.call == &dispatches_[index]; });
        start(*combine++, dispatches_[index].handle);
      }
    }
    receive_if([](const Pending& /*pending*/) { return true; });
    rank_.communicator().synchronize();
    // A result that is checked at once must be complete; one that is checked last must have lasted.
    for (const auto& verify : postponed_) verify();
  }

 private:
  struct Pending {
    Ticket ticket;
    int number;
    const void* call;
    std::function<void()> verify;
  };

  template <typename Call, typename... Handle>
  void start(const Call& call, const Handle&... handle) {
    const int number = calls_++;
    const auto verify = [&call, number] {
      SCOPED_TRACE("low-latency call " + std::to_string(number));
      call.verify();
    };
    receive_if([&](const Pending& pending) { return pending.number <= number - 2; });
    dawdle();
    if (random_.percent(30)) {
      call.run(handle...);
      return finish(verify);
    }
    pending_.push_back({call.send(handle...), number, &call, verify});
    if (random_.percent(30)) call.overwrite_input();
  }

  void receive_some() {
    if (random_.percent(50)) std::ranges::reverse(pending_);
    receive_if([&](const Pending& /*pending*/) { return random_.percent(30); });
  }

  void receive_if(const std::function<bool(const Pending&)>& due) {
    std::erase_if(pending_, [&](const Pending& pending) {
      if (!due(pending)) return false;
      dawdle();
      receive(rank_, pending.ticket);
      finish(pending.verify);
      return true;
    });
  }

  void finish(const std::function<void()>& verify) {
    if (random_.percent(30)) return verify();
    postponed_.push_back(verify);
  }

  void dawdle() {
    rank_.set_sms(random_.between(1, 3));
    if (random_.percent(90)) return;
    std::this_thread::sleep_for(std::chrono::microseconds(random_.between(1, 3000)));
  }

  Rank& rank_;
  const Script& script_;
  Random random_;
  std::vector<Round> rounds_;
  std::vector<LowLatencyDispatchCall> dispatches_;
  std::vector<LowLatencyCombineCall> combines_;
  std::vector<Pending> pending_;
  std::vector<std::function<void()>> postponed_;
  int calls_ = 0;
};

using LowLatencyProperty = ClusterTest;

TEST_P(LowLatencyProperty, CallsMatchTheReference) {
  const Cluster& cluster = GetParam();
  if (on_gpu() && cluster.nodes == 1 && cluster.seed >= 8) {
    GTEST_SKIP() << "one seed for each size of group is enough here";
  }
  Random random(cluster.seed);
  const int cases = (cluster.nodes == 1 ? 12 : 8) / (cluster.ranks() > 16 ? 4 : 1);
  const Script script = random_script(random, cluster, cases);
  const std::uint64_t private_seed = random.bits();
  const auto body = [&](Rank& rank) {
    Performer(rank, script, Random(private_seed + rank.index())).perform();
  };
  run_ranks(cluster.ranks(), body, options_for(script.cases));
}

std::vector<Cluster> clusters() {
  std::vector<Cluster> all = single_nodes(kSanitized ? 8 : 16);
  std::ranges::copy(wired_clusters(kSanitized ? 6 : 22), std::back_inserter(all));
  std::ranges::copy(wired_clusters(kSanitized ? 2 : 8, /*eager=*/true), std::back_inserter(all));
  std::ranges::copy(large_and_tcp_clusters(), std::back_inserter(all));
  return all;
}

INSTANTIATE_TEST_SUITE_P(, LowLatencyProperty, testing::ValuesIn(clusters()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace shuttle::test
