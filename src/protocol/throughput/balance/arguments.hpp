// What the stages of a balance plan are given, and the tables that the first leaves for the second.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/sync/check_ids.hpp"
#include "protocol/throughput/routes.hpp"

namespace shuttle::protocol::throughput {

/// A balance plan carries no rows, so the fields of its header that would describe them hold the
/// planner's settings.
struct BalanceHeader {
  static constexpr Field kChecksum = Field::kType;
  static constexpr Field kReplicas = Field::kMaxTokens;
  static constexpr Field kMinRows = Field::kHidden;
  static constexpr Field kMaxRows = Field::kScaleColumns;  // Negative if there is none.
};

/// Every rank has a block of *physical* expert ids: those of its own experts, and then one for each
/// of its slots.
struct PhysicalIds {
  Placement placement;
  int replicas;    // The slots of each rank.
  int first_slot;  // The most experts that any rank has of its own.

  [[nodiscard]] SHUTTLE_HD int per_rank() const { return first_slot + replicas; }
  [[nodiscard]] SHUTTLE_HD int slots() const { return placement.ranks * replicas; }
  [[nodiscard]] SHUTTLE_HD int on_owner(int expert) const {
    const int owner = placement.owner(expert);
    return owner * per_rank() + expert - placement.first(owner);
  }
  [[nodiscard]] SHUTTLE_HD int of_slot(int rank, int slot) const {
    return rank * per_rank() + first_slot + slot;
  }
};

inline constexpr int kNoReplica = -1;

/// A copy of an expert on another rank. A row's *place* is its number among all of its expert's
/// rows, which go by source rank and then by token.
struct alignas(16) Replica {
  std::int32_t expert;        // kNoExpert in a slot that stays empty.
  std::uint32_t first_place;  // It takes the rows from here to the first place of `next`.
  std::int32_t next;          // The same expert's replica for the later places, or kNoReplica.
  std::int32_t physical_id;
};

/// A rank's tokens are counted in at most this many *runs* of equal length, a block for each.
/// With the block that routes the weights, they fill a call's default of 16 SMs.
inline constexpr int kTokenRuns = 15;

/// A balance plan's memory. It starts with the routes of a rank-major dispatch whose tokens are
/// this rank's experts, and whose rows are its slots. That dispatch fetches the weights, and its
/// combine returns their gradients.
struct BalanceTables {
  Routes weights;
  std::int32_t* lent;  // The local indices of this rank's experts that have replicas, ascending.
  Replica* replicas;   // [ranks, replicas], in the order in which they were chosen.
  std::int16_t* first_replica;  // [experts]: the one with the earliest places, or kNoReplica.
  std::int32_t* earlier_ranks;  // [experts]: the rows that the ranks before this one send it.
  std::int32_t* runs;  // [runs, experts]: its rows in each run, and then in the earlier runs.
  std::size_t bytes;

  /// Null memory serves to learn `bytes`, which is the same on every rank.
  static BalanceTables at(void* memory, const PhysicalIds& physical, int rank, int nodes) {
    const Placement& placement = physical.placement;
    const auto experts = static_cast<std::size_t>(placement.experts);
    const auto routes = [&](int tokens) {
      return Routes::at(memory, {tokens, 0, {0, placement.ranks}, false, 1, nodes});
    };
    BalanceTables tables{};
    tables.weights = routes(placement.count(rank));
    LayoutBuilder take(memory);
    std::byte* start = nullptr;
    take(start, routes(physical.first_slot).bytes);
    take(tables.lent, physical.first_slot);
    take(tables.replicas, physical.slots());
    take(tables.first_replica, experts);
    take(tables.earlier_ranks, experts);
    take(tables.runs, kTokenRuns * experts);
    tables.bytes = take.bytes();
    return tables;
  }
};

struct BalanceArgs {
  CallHeader header;
  CallRecord call_record;
  CheckedIds ids;
  PhysicalIds physical;
  FastDivisor topk;
  int alignment;
  int run_tokens;  // A multiple of kTileTokens.
  int runs;
  BalanceTables tables;

  IdArray<void> ids_out;
  std::int32_t* experts_out;  // [ranks, replicas]
  std::int64_t* rows_before;  // [ranks]. Either may be null.
  std::int64_t* rows_after;
};

}  // namespace shuttle::protocol::throughput
