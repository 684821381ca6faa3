// The plan's local part: mark where this rank's tokens go, and number them by prefix sums.
// Atomics only set bits and add integers, so the rows do not depend on the order of threads.
#pragma once

#include <cstdint>

#include "protocol/throughput/plan/arguments.hpp"

namespace shuttle::protocol::throughput::detail {

SHUTTLE_HD bool counts_ids(const PlanArgs& args) {
  return !args.routes.expert_major && args.tokens_per_expert == nullptr;
}

template <ThreadGroup T>
SHUTTLE_HD void clear_tiles(const T& group, const Bitmap& bitmap, int first, int last) {
  for (const auto i : strided(group, static_cast<std::int64_t>(last - first) * bitmap.targets)) {
    (&bitmap.tile(first, 0))[i] = {};
  }
}

/// Sets the bits of this block's run of tiles or, if it is `dropping` rows, of all.
template <Block B, Variant V>
SHUTTLE_HD void mark_routes(const B& block, const Context<V>& context, const PlanArgs& args,
                            PlanScratch<V>& scratch, bool dropping) {
  State& state = context.state();
  const Routes& routes = args.routes;
  const int ranks = routes.placement.ranks;
  const int run = dropping ? routes.tiles() : ceil_div(routes.tiles(), block.count());
  const int first_tile = dropping ? 0 : min(block.index() * run, routes.tiles());
  const int last_tile = min(first_tile + run, routes.tiles());
  const int first = min(first_tile * kTileTokens, routes.tokens);
  const int tokens = min(last_tile * kTileTokens, routes.tokens) - first;

  clear_tiles(block, routes.by_rank, first_tile, last_tile);
  if (routes.expert_major) clear_tiles(block, routes.by_expert, first_tile, last_tile);
  for (const int expert : strided(block, routes.placement.experts)) scratch.per_expert[expert] = 0;
  block.sync();

  const auto dropped = [&](int token, int target) {
    return dropping && token >= scratch.first_dropped[target];
  };
  const auto route = [&](int token, int rank) {
    routes.by_rank.mark(token, rank);
    if (context.spans_nodes())
      routes.by_rank.mark(token, routes.node_target(context.node_of(rank)));
  };
  // Read as bytes: a caller's array may hold other values than 0 and 1.
  const auto* in_rank = reinterpret_cast<const std::uint8_t*>(args.token_in_rank);
  if (in_rank != nullptr) {
    pipeline(
        block, tokens * ranks, [&](int i) { return in_rank[first * ranks + i]; },
        [&](int i, std::uint8_t chosen) {
          if (chosen != 0 && !dropped(first + i / ranks, i % ranks))
            route(first + i / ranks, i % ranks);
        });
  }
  const int topk = args.ids.topk;
  pipeline(
      block, tokens * topk, [&](int i) { return args.ids.ids[first * topk + i]; },
      [&](int i, std::int64_t id) {
        const int token = first + i / topk;
        int expert = args.ids.expert(state, first * topk + i, id);
        const int owner = expert == kNoExpert ? -1 : routes.placement.owner(expert);
        if (owner >= 0 && dropped(token, routes.expert_major ? expert : owner)) expert = kNoExpert;
        if (routes.expert_major) routes.ids[first * topk + i] = static_cast<std::int16_t>(expert);
        if (expert == kNoExpert) return;
        if (in_rank == nullptr) route(token, owner);
        if (routes.expert_major) routes.by_expert.mark(token, expert);
        if (counts_ids(args) && (in_rank == nullptr || in_rank[token * ranks + owner] != 0)) {
          tally(scratch.per_expert[expert]);
        }
      });
  if (!counts_ids(args)) return;
  block.sync();
  add_tallies(block, routes.placement.experts, scratch.per_expert.data(),
              state.tokens_per_expert.data());
}

/// Fills in each tile's `before`, and gives each target's total. With few targets, each one's tiles
/// are split into runs so that the whole group has work.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void scan(const T& group, const Bitmap& bitmap, int tiles, PlanScratch<V>& scratch,
                     std::int32_t* totals) {
  const int targets = bitmap.targets;
  const int runs = max(min(min(PlanScratch<V>::kPartials / targets, tiles / 4), 64), 1);
  const int run_tiles = ceil_div(tiles, runs);
  const auto walk = [&](int job, auto visit) {
    const int first = job / targets * run_tiles;
    const auto tile = [&](int i) -> Tile& { return bitmap.tile(first + i, job % targets); };
    pipeline(
        SingleThread{}, min(run_tiles, tiles - first), [&](int i) { return tile(i).chosen.word; },
        [&](int i, std::uint32_t chosen) { visit(tile(i), popcount(chosen)); });
  };

  for (const int job : strided(group, (runs - 1) * targets)) {
    int count = 0;
    walk(job, [&](Tile& /*tile*/, int chosen) { count += chosen; });
    scratch.partials[job] = count;
  }
  group.sync();
  for (const int job : strided(group, runs * targets)) {
    int count = 0;
    for (int earlier = job - targets; earlier >= 0; earlier -= targets) {
      count += scratch.partials[earlier];
    }
    walk(job, [&](Tile& tile, int chosen) {
      tile.before = count;
      count += chosen;
    });
    if (job / targets == runs - 1) totals[job % targets] = count;
  }
  group.sync();
}

/// Leaves this rank's totals per rank and per expert in `scratch`.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void total_routes(const T& group, State& state, const PlanArgs& args,
                             PlanScratch<V>& scratch) {
  const Routes& routes = args.routes;
  if (routes.expert_major) {
    scan(group, routes.by_expert, routes.tiles(), scratch, scratch.per_expert.data());
  } else {
    for (const int expert : strided(group, routes.placement.experts)) {
      scratch.per_expert[expert] = counts_ids(args) ? state.tokens_per_expert[expert].swap(0)
                                                    : args.tokens_per_expert[expert];
    }
  }
  scan(group, routes.by_rank, routes.tiles(), scratch, scratch.per_rank.data());
}

}  // namespace shuttle::protocol::throughput::detail
