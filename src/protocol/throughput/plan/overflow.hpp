// Rows that do not fit, on a rank that drops them. Every rank has all counts and all limits, and so
// finds the same. Each source leaves its own entries out, and the ranks plan once more. No later
// stage then has to know that anything was dropped.
#pragma once

#include <cstdint>

#include "protocol/throughput/plan/counts.hpp"

namespace shuttle::protocol::throughput::detail {

/// For each expert or, in rank-major order, each rank, finds the first of this rank's tokens whose
/// row there is dropped. A token's row grows with its index, so all later ones are dropped too.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void find_dropped(const T& group, const Call<V>& call, const Routes& routes,
                             PlanScratch<V>& scratch) {
  const int rank = call.context().rank;
  const bool expert_major = routes.expert_major;
  const Bitmap& bitmap = expert_major ? routes.by_expert : routes.by_rank;
  const std::int32_t* counts =
      call.header_message(rank).counts() + (expert_major ? routes.by_rank.targets : 0);
  for (const int target : strided(group, expert_major ? bitmap.targets : routes.placement.ranks)) {
    const int owner = expert_major ? routes.placement.owner(target) : target;
    const int first_row =
        expert_major ? routes.first_rows[target] : routes.first_token(rank, owner);
    const auto room = max<std::int64_t>(rows_kept_by(call, owner) - first_row, 0);
    scratch.first_dropped[target] =
        room >= counts[target] ? routes.tokens
                               : bitmap.token_at(static_cast<int>(room), target, routes.tiles());
  }
  group.sync();
}

}  // namespace shuttle::protocol::throughput::detail
