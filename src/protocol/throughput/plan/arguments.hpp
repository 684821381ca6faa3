// What the plan's stage is given.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/sync/check_ids.hpp"
#include "protocol/throughput/routes.hpp"

namespace shuttle::protocol::throughput {

/// Row numbers are 32-bit. A total that reaches this is more than any tensor may hold.
inline constexpr std::int64_t kTooManyRows = INT32_MAX;

/// A plan receives no rows, so the members of its header that would describe them hold other
/// things.
struct PlanHeader {
  static constexpr auto kTokens = &CallHeader::rows_held;
  /// The rank drops the rows past this many. Negative if it drops none.
  static constexpr auto kRowsKept = &CallHeader::x_offset;
};

struct PlanArgs {
  CallHeader header;
  CallRecord call_record;
  Routes routes;
  CheckedIds ids;                         // Its topk is 0 if there are none.
  const bool* token_in_rank;              // If not null, it decides the routing.
  const std::int32_t* tokens_per_expert;  // If not null, it replaces a count of the ids.
  std::uint64_t plan_number;              // If not 0, the host waits for the counts.
  bool* overflowed;                       // Either may be null.
  std::int32_t* overflowed_here;
};

template <Variant V>
struct PlanScratch {
  static constexpr int kPartials = 1024;

  std::array<std::int32_t, V::kRanks + V::kNodes> per_rank;  // And then per node.
  PerExpert<std::int32_t> per_expert;
  std::array<std::int32_t, kPartials> partials;
  std::array<std::int32_t, max(V::kRanks, kMaxExperts)> first_dropped;  // See `find_dropped`.
};

}  // namespace shuttle::protocol::throughput
