// The stage that gives every token its rows: mark the routes, scan them, exchange the totals.
// Atomics only set bits and add integers, so the rows do not depend on the order of threads.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/sync/check_ids.hpp"
#include "protocol/sync/handshake.hpp"
#include "protocol/throughput/routes.hpp"

namespace shuttle::protocol::throughput {

/// Row numbers are 32-bit. A total that reaches this is more than any tensor may hold.
inline constexpr std::int64_t kTooManyRows = INT32_MAX;

struct PlanArgs {
  CallHeader header;
  CallRecord call_record;
  Routes routes;
  CheckedIds ids;                         // Its topk is 0 if there are none.
  const bool* token_in_rank;              // If not null, it decides the routing.
  const std::int32_t* tokens_per_expert;  // If not null, it replaces a count of the ids.
  std::uint64_t plan_number;              // If not 0, the host waits for the counts.
};

template <Variant V>
struct PlanScratch {
  static constexpr int kPartials = 1024;

  std::array<std::int32_t, V::kRanks + V::kNodes> per_rank;  // And then per node.
  PerExpert<std::int32_t> per_expert;
  std::array<std::int32_t, kPartials> partials;
};

namespace detail {

SHUTTLE_HD std::int32_t saturate(std::int64_t count) {
  return static_cast<std::int32_t>(min(count, kTooManyRows));
}

SHUTTLE_HD bool counts_ids(const PlanArgs& args) {
  return !args.routes.expert_major && args.tokens_per_expert == nullptr;
}

template <ThreadGroup T>
SHUTTLE_HD void clear_tiles(const T& group, const Bitmap& bitmap, int first, int last) {
  for (const auto i : strided(group, static_cast<std::int64_t>(last - first) * bitmap.targets)) {
    (&bitmap.tile(first, 0))[i] = {};
  }
}

/// Sets the bits of this block's run of tiles.
template <Block B, Variant V>
SHUTTLE_HD void mark_routes(const B& block, const Context<V>& context, const PlanArgs& args,
                            PlanScratch<V>& scratch) {
  State& state = context.state();
  const Routes& routes = args.routes;
  const int ranks = routes.placement.ranks;
  const int run = ceil_div(routes.tiles(), block.count());
  const int first_tile = min(block.index() * run, routes.tiles());
  const int last_tile = min(first_tile + run, routes.tiles());
  const int first = min(first_tile * kTileTokens, routes.tokens);
  const int tokens = min(last_tile * kTileTokens, routes.tokens) - first;

  clear_tiles(block, routes.by_rank, first_tile, last_tile);
  if (routes.expert_major) clear_tiles(block, routes.by_expert, first_tile, last_tile);
  for (const int expert : strided(block, routes.placement.experts)) scratch.per_expert[expert] = 0;
  block.sync();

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
          if (chosen != 0) route(first + i / ranks, i % ranks);
        });
  }
  const int topk = args.ids.topk;
  pipeline(
      block, tokens * topk, [&](int i) { return args.ids.ids[first * topk + i]; },
      [&](int i, std::int64_t id) {
        const int token = first + i / topk;
        const int expert = args.ids.expert(state, first * topk + i, id);
        if (routes.expert_major) routes.ids[first * topk + i] = static_cast<std::int16_t>(expert);
        if (expert == kNoExpert) return;
        const int owner = routes.placement.owner(expert);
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

/// One thread, as a ThreadSet: for loops that are serial but should still overlap their loads.
struct SingleThread {
  [[nodiscard]] SHUTTLE_HD static int thread_rank() { return 0; }
  [[nodiscard]] SHUTTLE_HD static int size() { return 1; }
};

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

/// Writes the totals after this call's headers. On one node a rank gets only its own experts'
/// counts, unless it must work out rows in its peers' expert-major outputs.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void write_totals(const T& group, const Call<V>& call, const Routes& routes,
                             const PlanScratch<V>& scratch) {
  const Context<V>& context = call.context();
  const int ranks = context.ranks;
  const int experts = routes.placement.experts;
  if (context.spans_nodes()) {
    const int targets = routes.by_rank.targets;
    std::int32_t* counts = call.header_message(context.rank).counts();
    for (const int i : strided(group, targets)) counts[i] = scratch.per_rank[i];
    for (const int i : strided(group, experts)) counts[targets + i] = scratch.per_expert[i];
    return;
  }
  for (const int i : strided(group, ranks * ranks)) {
    HeaderMessage& header_message = call.header_message(context.rank, context.staggered(i / ranks));
    header_message.counts()[i % ranks] = scratch.per_rank[i % ranks];
  }
  for (const int i : strided(group, routes.expert_major ? ranks * experts : experts)) {
    const int expert = i % experts;
    const int to =
        routes.expert_major ? context.staggered(i / experts) : routes.placement.owner(expert);
    call.header_message(context.rank, to).counts()[ranks + expert] = scratch.per_expert[expert];
  }
}

/// A plan receives no rows, and so its header's `rows_held` is free to give the rank's tokens.
template <Variant V>
SHUTTLE_HD std::int64_t tokens_of(const Call<V>& call, int source) {
  return call.header_message(source).header.rows_held;
}

/// Fails the call unless every count from which a row number will be computed is in range. In
/// rank-major order the experts' counts give no row number, and may be the caller's own.
template <ThreadGroup T, Variant V>
SHUTTLE_HD bool counts_in_range(const T& group, const Call<V>& call, const Routes& routes) {
  const int counts = routes.by_rank.targets + (routes.expert_major ? routes.placement.experts : 0);
  int culprit = -1;
  pipeline(
      group, call.context().ranks * counts,
      [&](int i) { return call.header_message(i / counts).counts()[i % counts]; },
      [&](int i, std::int32_t count) {
        if (count < 0 || count > kMaxTokens) culprit = i / counts;
      });
  for (const int source : strided(backwards(group), call.context().ranks)) {
    const std::int64_t tokens = tokens_of(call, source);
    if (tokens < 0 || tokens > kMaxTokens) culprit = source;
  }
  if (culprit >= 0) call.reject(culprit);
  return group.all(culprit < 0);
}

/// Sums the counts over their sources. Leaves in `scratch` each rank's tokens, and each
/// expert's total.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void sum_counts(const T& group, const Call<V>& call, const Routes& routes,
                           PlanScratch<V>& scratch) {
  const Context<V>& context = call.context();
  const Placement& placement = routes.placement;
  const int first_local = placement.first(context.rank);
  const int first = routes.expert_major ? 0 : first_local;
  const int experts = routes.expert_major ? placement.experts : placement.count(context.rank);

  // Ranks come last, so that they fall to other threads than the first experts.
  for (const int job : strided(group, experts + context.ranks)) {
    std::int64_t total = 0;
    if (job < experts) {
      const int expert = first + job;
      pipeline(
          SingleThread{}, context.ranks,
          [&](int source) {
            return call.header_message(source).counts()[routes.by_rank.targets + expert];
          },
          [&](int source, std::int32_t count) {
            if (routes.expert_major && source == context.rank) {
              routes.first_rows[expert] = saturate(total);
            }
            total += count;
          });
      scratch.per_expert[expert] = saturate(total);
      if (placement.owner(expert) == context.rank) {
        routes.counts[expert - first_local] = saturate(total);
      }
    } else {
      const int target = job - experts;
      const auto tokens = static_cast<std::int32_t>(tokens_of(call, target));
      pipeline(
          SingleThread{}, context.ranks,
          [&](int source) { return call.header_message(source).counts()[target]; },
          [&](int source, std::int32_t count) {
            total += count;
            routes.source_ends[source * context.ranks + target] = saturate(total);
          });
      scratch.per_rank[target] = tokens;
      routes.tokens_into_node[target] =
          context.spans_nodes()
              ? call.header_message(target).counts()[routes.node_target(context.node())]
              : tokens;
      if (target == context.rank) {
        routes.summary->tokens_in = saturate(total);
        routes.summary->rows_in = saturate(total);
        routes.summary->rows_used = saturate(total);
      }
    }
  }
  group.sync();
}

/// Records how many tokens will pass through each of this rank's RDMA rings.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void count_rdma_tokens(const T& group, const Call<V>& call, const Routes& routes) {
  const Context<V>& context = call.context();
  const auto tokens = [&](int source, int node) {
    const bool crosses = context.node_of(source) != node;
    return crosses ? call.header_message(source).counts()[routes.node_target(node)] : 0;
  };
  for (const int node : strided(group, context.nodes())) {
    routes.tokens_sent[node] = tokens(context.rank, node);
    routes.tokens_relayed[node] = tokens(context.rail_peer(node), context.node());
  }
}

/// Lays out every rank's expert-major output: each expert starts at a multiple of the alignment.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void place_experts(const T& group, int rank, const Routes& routes,
                              PlanScratch<V>& scratch) {
  const Placement& placement = routes.placement;
  for (const int owner : strided(group, placement.ranks)) {
    std::int64_t row = 0;
    std::int64_t used = 0;
    for (int expert = placement.first(owner); expert < placement.first(owner + 1); ++expert) {
      const std::int64_t count = scratch.per_expert[expert];
      scratch.per_expert[expert] = saturate(row);
      if (count > 0) used = row + count;
      row += round_up<std::int64_t>(count, routes.alignment);
    }
    if (owner != rank) continue;
    routes.summary->rows_in = saturate(row);
    routes.summary->rows_used = saturate(used);
  }
  group.sync();
  for (const int expert : strided(group, placement.experts)) {
    const std::int32_t start = scratch.per_expert[expert];
    routes.first_rows[expert] = saturate(std::int64_t{start} + routes.first_rows[expert]);
    if (placement.owner(expert) == rank) routes.starts[expert - placement.first(rank)] = start;
  }
}

template <ThreadGroup T, Variant V>
SHUTTLE_HD void report_counts(const T& group, const Context<V>& context, const PlanArgs& args) {
  const Routes& routes = args.routes;
  for (const int local : strided(group, routes.placement.count(context.rank))) {
    context.host_status->counts[local] = routes.counts[local];
  }
  if (is_leader(group)) context.host_status->rows = routes.summary->rows_in;
  group.sync();  // The leader's signal must cover every thread's counts.
  if (is_leader(group)) context.host_status->planned.post(args.plan_number);
}

}  // namespace detail

/// What a failed call leaves in its handle: zero counts, and an id that no later call accepts.
template <ThreadGroup T>
SHUTTLE_HD void invalidate_routes(const T& group, int rank, const Routes& routes) {
  const Placement& placement = routes.placement;
  for (const int i : strided(group, placement.ranks * placement.ranks)) routes.source_ends[i] = 0;
  for (const int local : strided(group, placement.count(rank))) routes.counts[local] = 0;
  if (is_leader(group)) *routes.summary = {};
}

template <Block B, Variant V>
SHUTTLE_HD void run_plan(const B& block, const Context<V>& context, const PlanArgs& args,
                         PlanScratch<V>& scratch) {
  const Call call(context, Operation::kPlan);
  State& state = context.state();
  const Routes& routes = args.routes;

  detail::mark_routes(block, context, args, scratch);
  if (!ends_last(block, state)) return;

  if (is_leader(block)) args.ids.report(call);
  detail::total_routes(block, state, args, scratch);
  // A failed rank's epoch has stopped, so its header slot may be one that a peer still reads.
  if (block.all(!call.failed())) detail::write_totals(block, call, routes, scratch);
  const int counts = routes.by_rank.targets + routes.placement.experts;
  if (!handshake(block, call, args.header, args.call_record, /*posts_header=*/true, counts) ||
      !detail::counts_in_range(block, call, routes)) {
    invalidate_routes(block, context.rank, routes);
    if (is_leader(block)) hold_stream(context);
    return;
  }

  detail::sum_counts(block, call, routes, scratch);
  if (context.spans_nodes()) detail::count_rdma_tokens(block, call, routes);
  if (routes.expert_major) detail::place_experts(block, context.rank, routes, scratch);
  if (args.plan_number != 0) detail::report_counts(block, context, args);
  if (is_leader(block)) {
    std::int32_t most = 0;
    for (int rank = 0; rank < context.ranks; ++rank) most = max(most, scratch.per_rank[rank]);
    routes.summary->max_tokens = most;
    routes.summary->tokens_out = routes.tokens;
    routes.summary->dispatched = 0;
    routes.summary->rank = context.rank;
    routes.summary->ranks = static_cast<std::int16_t>(context.ranks);
    routes.summary->nodes = static_cast<std::int16_t>(context.nodes());
    routes.summary->id = context.identity + call.epoch();
    state.epoch = call.epoch();
  }
}

}  // namespace shuttle::protocol::throughput
