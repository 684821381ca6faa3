// A damaged message gives a fault or some result, but no access out of range and no endless wait.
#include <algorithm>
#include <array>
#include <utility>

#include "fuzz/scenario.hpp"
#include "fuzz/targets.hpp"
#include "protocol/state/call_header.hpp"

namespace shuttle::test::fuzz {
namespace {

Scenario read_scenario(Input& input) {
  constexpr std::array<std::pair<int, int>, 6> kGroups{
      {{2, 2}, {3, 3}, {2, 1}, {3, 1}, {4, 2}, {4, 2}}};
  const auto [ranks, node_size] = kGroups[input.below(kGroups.size())];
  Scenario scenario{.ranks = ranks, .node_size = node_size};
  scenario.rails = input.flag() && node_size < ranks;
  scenario.eager = input.flag() && node_size < ranks;
  scenario.masks = input.flag() && !scenario.rails && !scenario.eager;
  scenario.tokens = 1 + input.below(Scenario::kMaxCallTokens);
  scenario.topk = 1 + input.below(4);
  scenario.stride = input.below(4);
  scenario.expert_major = input.flag();
  scenario.in_heap = input.byte();
  scenario.extras = input.flag();
  scenario.partial_sums = static_cast<PartialSums>(input.below(3));
  scenario.quantizes = input.flag();
  scenario.column_major = input.flag();
  if (input.below(4) == 1) scenario.max_rows = input.below(2 * Scenario::kMaxCallTokens);
  return scenario;
}

Damage read_damage(Input& input, int ranks) {
  using enum Stage;
  using enum MessageKind;
  constexpr auto kKinds =
      std::to_array<std::pair<Stage, MessageKind>>({{kPlan, kHeader},
                                                    {kPlan, kCounts},
                                                    {kPlan, kCounts},
                                                    {kDispatch, kHeader},
                                                    {kDispatch, kAbort},
                                                    {kDispatch, kRecord},
                                                    {kDispatch, kTokenMeta},
                                                    {kCombine, kHeader},
                                                    {kCombine, kSlotMeta},
                                                    {kCombine, kGatherList},
                                                    {kLowLatencyDispatch, kHeader},
                                                    {kLowLatencyDispatch, kAbort},
                                                    {kLowLatencyDispatch, kCounts},
                                                    {kLowLatencyDispatch, kEntry},
                                                    {kLowLatencyDispatch, kSlot},
                                                    {kLowLatencyDispatch, kPacketFlag},
                                                    {kLowLatencyCombine, kHeader},
                                                    {kLowLatencyCombine, kSlot},
                                                    {kLowLatencyCombine, kPacketFlag},
                                                    {kBalance, kHeader},
                                                    {kBalance, kCounts}});
  const auto [stage, message_kind] = kKinds[input.below(kKinds.size())];
  const int reader = input.below(ranks);
  const int peer = (reader + 1 + input.below(ranks - 1)) % ranks;
  // Most of a header is fields that are only compared. Its rows and offsets come last.
  const int word = message_kind == kHeader && input.flag() ? 2 * protocol::kFields + input.below(8)
                                                           : input.byte();
  return {stage, message_kind, peer, word, input.word(), input.flag(), input.below(4), reader};
}

}  // namespace

bool fuzz_messages(Input input) {
  Scenario scenario = read_scenario(input);
  scenario.damages.resize(input.below(8));
  for (Damage& damage : scenario.damages) damage = read_damage(input, scenario.ranks);

  bool failed = false;
  for (const std::optional<Error>& error : play(scenario)) {
    if (!error) continue;
    failed = true;
    const std::string text = error->what();
    require(!scenario.damages.empty(), "a fault without damage: " + text);
    require(error->culprit() >= 0 && error->culprit() < scenario.ranks, "no such rank: " + text);
  }
  return failed;
}

}  // namespace shuttle::test::fuzz
