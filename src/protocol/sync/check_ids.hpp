// Checks of a caller's expert ids, shared by the stages that read them first.
#pragma once

#include <cstdint>

#include "protocol/base/expert_placement.hpp"
#include "protocol/sync/completion.hpp"

namespace shuttle::protocol {

struct CheckedIds {
  IdArray<const void> ids;
  int tokens;
  int topk;
  Placement placement;

  [[nodiscard]] SHUTTLE_HD int entries() const { return tokens * topk; }

  /// The expert that `id`, read from `entry`, names, or kNoExpert. A bad id is noted for `report`.
  [[nodiscard]] SHUTTLE_HD int expert(State& state, int entry, std::int64_t id) const {
    if (placement.holds(id)) return static_cast<int>(id);
    if (id != kNoExpert) state.bad_id.raise_to(entries() - entry);
    return kNoExpert;
  }

  /// Fails the call if any block found a bad id, naming the first. For one thread of the last
  /// block.
  template <Variant V>
  SHUTTLE_HD void report(const Call<V>& call) const {
    const std::int64_t from_end = call.context().state().bad_id.swap(0);
    if (from_end == 0) return;
    const auto entry = static_cast<int>(entries() - from_end);
    call.raise({.cause = Cause::kBadId,
                .culprit = call.context().rank,
                .token = entry / topk,
                .slot = entry % topk,
                .value = ids[entry],
                .expected = placement.experts});
  }
};

/// A block counts in its own memory, then adds what it found to the rank's totals.
template <ThreadGroup T>
SHUTTLE_HD void add_tallies(const T& group, int count, const std::int32_t* tallies,
                            Counter<std::int32_t>* totals) {
  for (const int i : strided(group, count)) {
    if (tallies[i] != 0) totals[i].add(tallies[i]);
  }
}

}  // namespace shuttle::protocol
