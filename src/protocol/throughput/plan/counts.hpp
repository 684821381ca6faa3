// The counts that ranks exchange in a plan, and the rows that follow from them.
#pragma once

#include <cstdint>

#include "protocol/throughput/plan/marking.hpp"

namespace shuttle::protocol::throughput::detail {

SHUTTLE_HD std::int32_t saturate(std::int64_t count) {
  return static_cast<std::int32_t>(min(count, kTooManyRows));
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

template <Variant V>
SHUTTLE_HD std::int64_t tokens_of(const Call<V>& call, int source) {
  return call.header_message(source).header.*PlanHeader::kTokens;
}

SHUTTLE_HD std::int64_t rows_kept_by(const CallHeader& header) {
  const std::int64_t rows = header.*PlanHeader::kRowsKept;
  return rows < 0 ? INT64_MAX : rows;
}

template <Variant V>
SHUTTLE_HD std::int64_t rows_kept_by(const Call<V>& call, int rank) {
  if (SHUTTLE_FAULT(only_the_full_rank_plans_again) && rank != call.context().rank)
    return INT64_MAX;
  return rows_kept_by(call.header_message(rank).header);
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
/// expert's total. Returns whether this thread's part of the ranks keep all rank-major rows.
template <ThreadGroup T, Variant V>
SHUTTLE_HD bool sum_counts(const T& group, const Call<V>& call, const Routes& routes,
                           PlanScratch<V>& scratch) {
  const Context<V>& context = call.context();
  const Placement& placement = routes.placement;
  const int first_local = placement.first(context.rank);
  const int first = routes.expert_major ? 0 : first_local;
  const int experts = routes.expert_major ? placement.experts : placement.count(context.rank);

  bool fits = true;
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
      fits &= total <= rows_kept_by(call, target);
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
  return fits;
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
/// Returns whether this thread's part of the ranks keep all rows.
template <ThreadGroup T, Variant V>
SHUTTLE_HD bool place_experts(const T& group, const Call<V>& call, const Routes& routes,
                              PlanScratch<V>& scratch) {
  const int rank = call.context().rank;
  bool fits = true;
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
    fits &= used <= rows_kept_by(call, owner);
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
  return fits;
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

}  // namespace shuttle::protocol::throughput::detail
