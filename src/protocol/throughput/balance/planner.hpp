// Chooses the replicas of one node. Every rank runs this on the same integers, and so all find the
// same. Loads count *tiles* of `alignment` rows, so that padding is part of them and a replica adds
// none.
//
// Each step takes the fullest rank's largest expert, and moves as much of it to the emptiest rank
// with a free slot as brings that rank to the mean. A rank never borrows beyond the mean, so the
// fullest has only experts of its own, and the greatest load never grows.
//
// The steps end when that load is within 1/64 of the mean, or when the replicas would no longer pay
// for their weights: on average, each must take `min_rows` off the donors' excess over the mean.
// Neither holds in a node that starts with a rank above `max_rows`.
//
// The bound. Let R ranks with at most L experts and n slots each have S tiles in all, and let the
// steps end with a fullest rank of D tiles, which is above the mean. Every other rank has then
// reached the mean, or has used all its slots. Each of those took a whole expert, the largest of a
// rank with at least D tiles, so that rank has n D / L tiles or more. Some rank is below the mean,
// and so those at the mean have that many too. Hence S >= D + (R - 1) n D / L.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/throughput/balance/arguments.hpp"

namespace shuttle::protocol::throughput {

/// The most tiles that the planner leaves on one of `ranks` that have `tiles` together, if they are
/// more than its `max_rows`.
constexpr std::int64_t most_tiles(std::int64_t tiles, int ranks, int experts, int replicas) {
  return max(ceil_div<std::int64_t>(tiles, ranks),
             tiles * experts / (experts + (ranks - 1) * replicas));
}

template <Variant V>
struct BalanceScratch {
  /// The marks of a run and then, for the planner, the tiles that each expert's owner keeps.
  PerExpert<std::uint32_t> words;
  PerExpert<std::int16_t> first_replica;
  std::array<std::int64_t, V::kRanks> load;
  std::array<std::int16_t, V::kRanks> borrowed;
};

/// For one warp.
template <Warp W, Variant V>
class Planner {
 public:
  SHUTTLE_HD Planner(const W& warp, const Context<V>& context, const BalanceArgs& args,
                     BalanceScratch<V>& scratch, int node)
      : warp_(warp),
        args_(args),
        scratch_(scratch),
        first_(context.rank_at(node, 0)),
        ranks_(context.local_ranks()) {}

  SHUTTLE_HD void run() const {
    constexpr int kTolerance = 64;
    std::int64_t total = 0;
    for (int i = 0; i < ranks_; ++i) total += scratch_.load[first_ + i];
    const auto mean = ceil_div<std::int64_t>(total, ranks_);
    Pair ranks = fullest_and_emptiest(mean);
    const std::int64_t max_rows = args_.header[BalanceHeader::kMaxRows];
    const bool overflows = max_rows >= 0 && ranks.donor.tiles * args_.alignment > max_rows;
    const std::int64_t enough = overflows ? mean : mean + mean / kTolerance;
    const std::int64_t cost = overflows ? 0 : args_.header[BalanceHeader::kMinRows];

    std::int64_t gain = 0;  // In rows.
    while (ranks.donor.tiles > enough && ranks.borrower.tiles > 0) {
      const Choice expert = largest_expert(ranks.donor.index);
      const std::int64_t tiles = min(expert.tiles, ranks.borrower.tiles);
      gain += min(tiles, ranks.donor.tiles - mean) * args_.alignment - cost;
      if (gain < 0) return;
      warp_.sync();  // Every thread has read the loads that this changes.
      if (is_leader(warp_)) lend(ranks, expert, tiles, mean);
      warp_.sync();
      ranks = fullest_and_emptiest(mean);
    }
  }

 private:
  struct Choice {
    int index;
    std::int64_t tiles;
  };
  struct Pair {
    Choice donor;     // With its load.
    Choice borrower;  // With the tiles that it lacks, which are none if no rank can borrow.
  };

  /// The greatest key is that of the lowest index among those with the most tiles.
  static constexpr std::uint64_t kIndices = 1U << 16U;
  SHUTTLE_HD static std::uint64_t key(int index, std::int64_t tiles) {
    return static_cast<std::uint64_t>(tiles) * kIndices + (kIndices - 1 - index);
  }
  [[nodiscard]] SHUTTLE_HD Choice greatest(std::uint64_t own_key) const {
    const std::uint64_t best = warp_.reduce_max(own_key);
    return {static_cast<int>(kIndices - 1 - best % kIndices),
            static_cast<std::int64_t>(best / kIndices)};
  }

  /// One warp waits for each instruction's result, so the two searches share a loop.
  [[nodiscard]] SHUTTLE_HD Pair fullest_and_emptiest(std::int64_t mean) const {
    std::uint64_t fullest = 0;
    std::uint64_t emptiest = 0;
    for (const int i : strided(warp_, ranks_)) {
      const int rank = first_ + i;
      const std::int64_t load = scratch_.load[rank];
      const bool borrows = scratch_.borrowed[rank] < args_.physical.replicas && load < mean;
      fullest = max(fullest, key(rank, load));
      emptiest = max(emptiest, key(rank, borrows ? mean - load : 0));
    }
    return {greatest(fullest), greatest(emptiest)};
  }

  [[nodiscard]] SHUTTLE_HD Choice largest_expert(int rank) const {
    const Placement& placement = args_.physical.placement;
    const int first = placement.first(rank);
    std::uint64_t largest = 0;
    for (const int i : strided(warp_, placement.count(rank)))
      largest = max(largest, key(first + i, scratch_.words[first + i]));
    return greatest(largest);
  }

  /// The replica takes the last tiles of those that the owner has kept so far.
  SHUTTLE_HD void lend(const Pair& ranks, const Choice& expert, std::int64_t tiles,
                       std::int64_t mean) const {
    const int borrower = ranks.borrower.index;
    const int next = scratch_.first_replica[expert.index];
    const int index = borrower * args_.physical.replicas + scratch_.borrowed[borrower]++;
    const auto kept = static_cast<std::uint32_t>(expert.tiles - tiles);
    scratch_.words[expert.index] = kept;
    scratch_.first_replica[expert.index] = static_cast<std::int16_t>(index);
    scratch_.load[ranks.donor.index] = ranks.donor.tiles - tiles;
    scratch_.load[borrower] = mean - ranks.borrower.tiles + tiles;
    args_.tables.replicas[index] = {expert.index, kept * args_.alignment, next, 0};
  }

  W warp_;
  const BalanceArgs& args_;
  BalanceScratch<V>& scratch_;
  int first_;
  int ranks_;
};

}  // namespace shuttle::protocol::throughput
