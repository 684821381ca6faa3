// Chooses the replicas of one node. Every rank runs this on the same integers, and so all find the
// same. Loads count *tiles* of `alignment` rows, so that padding is part of them and a replica adds
// none.
//
// Each step takes the fullest rank's largest expert, and moves as much of it to the emptiest rank
// with a free slot as brings that rank to the mean. A rank never borrows beyond the mean, so the
// fullest has only experts of its own, and the greatest load never grows. The steps end when that
// is within 1/64 of the mean or, in a node that had a rank above `max_rows`, at the mean.
//
// The bound. Let R ranks with at most L experts and n slots each have S tiles in all, and let the
// steps end with a fullest rank of D tiles, which is above the mean. Every other rank has then
// reached the mean, or has used all its slots. Each of those took a whole expert, the largest of a
// rank with at least D tiles. So every other rank has the mean or n D / L tiles, and not all can
// have the mean. Hence S >= D + (R - 1) n D / L.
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
    std::int64_t total = 0;
    for (int i = 0; i < ranks_; ++i) total += scratch_.load[first_ + i];
    const auto mean = ceil_div<std::int64_t>(total, ranks_);
    Choice donor = fullest();
    const std::int64_t enough = acceptable_load(donor.tiles, mean);
    for (; donor.tiles > enough; donor = fullest()) {
      const Choice borrower = emptiest(mean);
      if (borrower.tiles == 0) return;
      const Choice expert = largest_expert(donor.index);
      warp_.sync();  // Every thread has read the loads that this changes.
      if (is_leader(warp_))
        lend(donor.index, expert.index, borrower.index, min(expert.tiles, borrower.tiles));
      warp_.sync();
    }
  }

 private:
  struct Choice {
    int index;
    std::int64_t tiles;
  };

  /// The load that the fullest rank may keep. A node's replicas are fetched at the same time, so it
  /// is their whole gain that must pay for the weights.
  [[nodiscard]] SHUTTLE_HD std::int64_t acceptable_load(std::int64_t fullest,
                                                        std::int64_t mean) const {
    constexpr int kTolerance = 64;
    const std::int64_t max_rows = args_.header[BalanceHeader::kMaxRows];
    if (max_rows >= 0 && fullest * args_.alignment > max_rows) return mean;
    const bool pays = (fullest - mean) * args_.alignment >= args_.header[BalanceHeader::kMinRows];
    return pays ? mean + mean / kTolerance : fullest;
  }

  /// The lowest of `count` indices from `first` on that have the most tiles.
  template <typename TilesAt>
  [[nodiscard]] SHUTTLE_HD Choice most(int first, int count, TilesAt tiles_at) const {
    constexpr std::uint64_t kIndices = 1U << 16U;
    std::uint64_t best = 0;
    for (const int i : strided(warp_, count)) {
      const auto tiles = static_cast<std::uint64_t>(tiles_at(first + i));
      best = max(best, tiles * kIndices + (kIndices - 1 - i));
    }
    best = warp_.reduce_max(best);
    return {first + static_cast<int>(kIndices - 1 - best % kIndices),
            static_cast<std::int64_t>(best / kIndices)};
  }

  [[nodiscard]] SHUTTLE_HD Choice fullest() const {
    return most(first_, ranks_, [&](int rank) { return scratch_.load[rank]; });
  }
  /// Among the ranks with a free slot, with the tiles that it lacks.
  [[nodiscard]] SHUTTLE_HD Choice emptiest(std::int64_t mean) const {
    return most(first_, ranks_, [&](int rank) {
      const bool has_slot = scratch_.borrowed[rank] < args_.physical.replicas;
      return max<std::int64_t>(has_slot ? mean - scratch_.load[rank] : 0, 0);
    });
  }
  [[nodiscard]] SHUTTLE_HD Choice largest_expert(int rank) const {
    const Placement& placement = args_.physical.placement;
    return most(placement.first(rank), placement.count(rank),
                [&](int expert) { return scratch_.words[expert]; });
  }

  /// The replica takes the last tiles of those that the owner has kept so far.
  SHUTTLE_HD void lend(int donor, int expert, int borrower, std::int64_t tiles) const {
    const int index = borrower * args_.physical.replicas + scratch_.borrowed[borrower]++;
    const std::uint32_t kept = scratch_.words[expert] -= static_cast<std::uint32_t>(tiles);
    args_.tables.replicas[index] = {expert, kept * args_.alignment, scratch_.first_replica[expert],
                                    0};
    scratch_.first_replica[expert] = static_cast<std::int16_t>(index);
    scratch_.load[donor] -= tiles;
    scratch_.load[borrower] += tiles;
  }

  W warp_;
  const BalanceArgs& args_;
  BalanceScratch<V>& scratch_;
  int first_;
  int ranks_;
};

}  // namespace shuttle::protocol::throughput
