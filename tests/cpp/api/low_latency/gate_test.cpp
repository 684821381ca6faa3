// Gated combines whose counters come late, or never. The property test has those that have come.
#include <gtest/gtest.h>

#include <chrono>
#include <ranges>
#include <thread>

#include "support/cluster.hpp"
#include "support/low_latency_calls.hpp"

namespace shuttle::test {
namespace {

constexpr std::uint32_t kTarget = LowLatencyCombineCall::kGateTarget;

using GatedCombine = ClusterTest;

INSTANTIATE_TEST_SUITE_P(, GatedCombine,
                         testing::Values(Cluster{}, Cluster{2, 2},
                                         Cluster{2, 2, Topology::kRails, Link::kOrderedWire,
                                                 /*eager=*/true}),
                         testing::PrintToStringParamName());

/// Writes a rank's rows from the last counter's to the first's. It pauses before the last two, so
/// that rows leave in both of the send's stages.
void produce(const Device& device, const LowLatencyCombineCall& call, const Bytes& x,
             const std::vector<GatedRows>& awaited) {
  const std::int64_t row_bytes = call.input.hidden * size_of(call.input.type);
  for (const GatedRows& rows : awaited | std::views::reverse) {
    if (&rows - awaited.data() < 2) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    const auto first = x.begin() + rows.first * row_bytes;
    device.upload(call.rows + rows.first * row_bytes, {first, first + rows.count * row_bytes});
    device.release(call.counters + rows.counter, kTarget);
  }
}

TEST_P(GatedCombine, ReadsARowOnlyOnceItsCounterHasCome) {
  const RoutingSpec routing{.tokens = {20, 9, 0, 31}, .experts = 12, .topk = 3};
  const std::vector cases{
      LowLatencyCase(routing, {}, {.hidden = 4104, .gate_block_rows = 0}),
      LowLatencyCase(routing, {}, {.hidden = 640, .fp8 = true, .gate_block_rows = 4}),
      LowLatencyCase(routing, {}, {.hidden = 1024, .logfmt = true, .gate_block_rows = 64})};
  const auto body = [&](Rank& rank) {
    const Device other_stream;
    for (const LowLatencyCase& reference : cases) {
      const auto round = LowLatencyRound::prepare(rank, reference);
      const auto awaited = gated_rows(reference.routing, rank.index(),
                                      reference.combine.spec.gate_block_rows.value_or(0));
      round.combine.overwrite_input();
      // A counter that is above its target has not come either.
      for (const GatedRows& rows : awaited)
        other_stream.release(round.combine.counters + rows.counter,
                             rows.counter % 2 == 0 ? 0 : kTarget + 1);
      round.dispatch.run();
      const std::jthread producer([&] {
        produce(other_stream, round.combine, reference.combine.ranks[rank.index()].x, awaited);
      });
      round.combine.run(round.dispatch.handle);
      round.verify();
    }
    rank.barrier();  // A stream may end only when no rank is in a call.
  };
  run_ranks(4, body, options_for(cases));
}

TEST_P(GatedCombine, TimeoutNamesTheCounterThatNeverCame) {
  const LowLatencyCase reference({.tokens = {6, 9, 7, 5}, .topk = 3}, {}, {.gate_block_rows = 2});
  const GatedRows missing = gated_rows(reference.routing, 1, 2).back();
  const std::string counter = "counter " + std::to_string(missing.counter) +
                              " of its gate, for local expert 1, which is 5 and must become " +
                              std::to_string(kTarget);
  Options impatient = options_for(reference);
  impatient.timeout_seconds = 0.3;
  run_ranks(reference, [&](Rank& rank) {
    // The dispatch has a long timeout, so that a busy machine cannot fail it.
    const auto round = LowLatencyRound::prepare(rank, reference);
    round.dispatch.run();
    rank.communicator().synchronize();
    rank.barrier();
    rank.connect(impatient);
    if (rank.index() == 1) rank.device().release(round.combine.counters + missing.counter, 5);
    // The others call only afterwards, so that the gate's own deadline is the one that passes.
    for (const bool gated : {true, false}) {
      rank.barrier();
      if (gated != (rank.index() == 1)) continue;
      expect_failure(rank, {ErrorCode::kTimeout, 1, {"0.3 s for a counter", gated ? counter : ""}},
                     [&] { round.combine.run(round.dispatch.handle); });
      round.combine.expect_poisoned();
    }
  });
}

}  // namespace
}  // namespace shuttle::test
