// Each check on a peer's offsets and counts gives a `system` error that names that peer.
#include <cstddef>

#include "common/failure.hpp"
#include "fuzz/scenario.hpp"
#include "fuzz/targets.hpp"
#include "protocol/state/fault.hpp"

namespace shuttle::test::fuzz {
namespace {

constexpr int kFar = 1 << 20;  // Beyond any tensor here, and a multiple of any alignment.

// Indices of 32-bit words in messages.
constexpr int kRowsNeeded = offsetof(protocol::CallHeader, rows_needed) / 4;
constexpr int kXOffset = offsetof(protocol::CallHeader, x_offset) / 4;
constexpr int kScalesOffset = offsetof(protocol::CallHeader, scales_offset) / 4;
constexpr int kCulprit = offsetof(protocol::Fault, culprit) / 4;

/// Returns whether the scenario works without the damage, and with it blames the sender.
bool is_rejected(const char* what, Scenario scenario, const Damage& damage) {
  const std::optional<Error> without = play(scenario)[damage.reader];
  scenario.damages = {damage};
  const std::optional<Error> with = play(scenario)[damage.reader];
  const std::string phrase = concat("rank ", damage.peer, " sent an offset or a count");
  if (!without && with && with->code() == ErrorCode::kSystem && with->culprit() == damage.peer &&
      std::string(with->what()).find(phrase) != std::string::npos) {
    return true;
  }
  const std::optional<Error>& found = without ? without : with;
  std::ignore = std::fprintf(stderr, "%s: %s\n", what, found ? found->what() : "no error");
  return false;
}

}  // namespace

void check_rejections() {
  using enum Stage;
  using enum MessageKind;
  // The peer is not the last rank, nor the reader's only one, so no guess would name it.
  const Scenario node{.ranks = 3, .tokens = 2, .extras = true};
  const Scenario by_expert{.ranks = 3, .expert_major = true};
  const Scenario in_rings{.ranks = 3, .in_heap = 0};
  const Scenario in_rings_by_expert{.ranks = 3, .expert_major = true, .in_heap = 0};
  const Scenario nodes{.ranks = 4, .node_size = 2};
  const Scenario nodes_by_expert{.ranks = 4, .node_size = 2, .expert_major = true};
  const Scenario eager{.ranks = 4, .node_size = 2, .eager = true};
  const Scenario masked{.ranks = 3, .masks = true};
  constexpr PartialSums kNone = PartialSums::kNone;
  const Scenario terms{.ranks = 4, .node_size = 2, .expert_major = true, .partial_sums = kNone};
  // In a TokenMeta: after the token and its top-k entries.
  const int first_position = 1 + 3 * nodes.topk;

  struct Case {
    const char* what;
    const Scenario& scenario;
    Damage damage;
  };
  const std::initializer_list<Case> cases{
      {"a plan's negative count", node, {kPlan, kCounts, 1, 0, -1}},
      {"a plan's huge count", nodes, {kPlan, kCounts, 2, 0, INT32_MAX}},
      {"a plan's count for an expert", by_expert, {kPlan, kCounts, 1, 3, -1}},
      {"a balance plan's negative count", node, {kBalance, kCounts, 1, 0, -1}},
      {"a balance plan's huge count", nodes, {kBalance, kCounts, 2, 7, INT32_MAX}},
      {"an output past the heap", node, {kDispatch, kHeader, 1, kXOffset, kFar}},
      {"an output out of line", node, {kDispatch, kHeader, 1, kXOffset, 8}},
      {"scales past the heap", node, {kDispatch, kHeader, 1, kScalesOffset, kFar}},
      {"an input past the heap", node, {kCombine, kHeader, 1, kXOffset, kFar}},
      {"fewer rows than tokens", node, {kDispatch, kHeader, 1, kRowsNeeded, 1}},
      {"a record's expert, in place", node, {kDispatch, kRecord, 1, 0, 2}},
      {"a record's negative expert", node, {kDispatch, kRecord, 1, 0, -2}},
      {"a pulled token's expert", in_rings, {kDispatch, kTokenMeta, 1, 2 + 3 * 5, 2}},
      {"a pulled token's position", in_rings, {kDispatch, kTokenMeta, 1, 1 + 3 * 6, kFar}},
      {"a pulled token's row", by_expert, {kDispatch, kTokenMeta, 1, 2 + 3 * 5, kFar}},
      {"a pulled token's repeated row", by_expert, {kDispatch, kTokenMeta, 1, 2 + 3 * 5, -kFar}},
      {"a TokenMeta's position", nodes, {kDispatch, kTokenMeta, 2, first_position, kFar}},
      {"a TokenMeta's row", nodes_by_expert, {kDispatch, kTokenMeta, 2, 2 + 3 * 6, kFar}},
      {"a SlotMeta's row", by_expert, {kCombine, kSlotMeta, 1, 0, kFar}},
      {"a SlotMeta's row, without a heap", in_rings_by_expert, {kCombine, kSlotMeta, 1, 0, 0}},
      {"a gather list's position", nodes, {kCombine, kGatherList, 2, 0, kFar}},
      {"a term's row", terms, {kCombine, kSlotMeta, 1, 0, kFar}},
      {"a term list's place in its chunk", terms, {kCombine, kGatherList, 2, 0, kFar}},
      {"a term list's count", terms, {kCombine, kGatherList, 2, 1, 5}},
      {"a term list's local rank", terms, {kCombine, kGatherList, 2, 2, 2}},
      {"a term list's index", terms, {kCombine, kGatherList, 2, 3, -1}},
      {"an entry's token", node, {kLowLatencyDispatch, kEntry, 1, 0, 2}},
      {"an entry's token, when eager", eager, {kLowLatencyDispatch, kEntry, 2, 0, 0xffff}},
      {"an entry's slot", node, {kLowLatencyDispatch, kEntry, 1, 0, 6 << 16}},
      {"an entry's expert", masked, {kLowLatencyDispatch, kEntry, 1, 1, 2}},
      {"an entry's index", node, {kLowLatencyDispatch, kEntry, 1, 1, 100 << 16}},
      {"a list's count, too high for the next rank's rows",
       node,
       {kLowLatencyDispatch, kCounts, 1, 0, 4}},
      {"a list's negative count", nodes, {kLowLatencyDispatch, kCounts, 1, 0, -1}},
      {"a list's total", node, {kLowLatencyDispatch, kCounts, 1, 2, kFar}},
      {"an abort message's culprit", node, {kDispatch, kAbort, 1, kCulprit, 3}},
      {"an abort message's cause", node, {kDispatch, kAbort, 1, 0, 0xff}},
  };
  bool all = true;
  for (const Case& one : cases) all &= is_rejected(one.what, one.scenario, one.damage);
  require(all, "some damage was not blamed on its sender");

  // No check is needed here, but arithmetic on the owner must not overflow.
  Scenario scenario = nodes;
  scenario.damages = {{.stage = kDispatch,
                       .message_kind = kTokenMeta,
                       .peer = 0,
                       .word = 1,
                       .value = INT32_MIN,
                       .reader = 2}};
  require(!play(scenario)[2], "a TokenMeta's owner that is no rank failed the call");
}

}  // namespace shuttle::test::fuzz
