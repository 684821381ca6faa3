// The stage that gives every token its rows: mark the routes, scan them, exchange the totals.
#pragma once

#include <cstdint>

#include "protocol/sync/handshake.hpp"
#include "protocol/throughput/plan/overflow.hpp"

namespace shuttle::protocol::throughput {

/// What a failed call leaves in its handle: zero counts, and an id that no later call accepts.
template <ThreadGroup T>
SHUTTLE_HD void invalidate_routes(const T& group, int rank, const Routes& routes) {
  const Placement& placement = routes.placement;
  for (const int i : strided(group, placement.ranks * placement.ranks)) routes.source_ends[i] = 0;
  for (const int local : strided(group, placement.count(rank))) routes.counts[local] = 0;
  if (is_leader(group)) *routes.summary = {};
}

namespace detail {

/// False if the call has failed.
template <Block B, Variant V>
SHUTTLE_HD bool exchange_counts(const B& block, const Call<V>& call, const PlanArgs& args,
                                PlanScratch<V>& scratch) {
  const Routes& routes = args.routes;
  if (is_leader(block)) args.ids.report(call);
  total_routes(block, call.context().state(), args, scratch);
  // A failed rank's epoch has stopped, so its header slot may be one that a peer still reads.
  if (block.all(!call.failed())) write_totals(block, call, routes, scratch);
  const int counts = routes.by_rank.targets + routes.placement.experts;
  return handshake(block, call, args.header, args.call_record, /*posts_header=*/true, counts) &&
         counts_in_range(block, call, routes);
}

/// For one thread.
template <Variant V>
SHUTTLE_HD void summarise(const Call<V>& call, const Routes& routes,
                          const PlanScratch<V>& scratch) {
  const Context<V>& context = call.context();
  std::int32_t most = 0;
  for (int rank = 0; rank < context.ranks; ++rank) most = max(most, scratch.per_rank[rank]);
  routes.summary->max_tokens = most;
  routes.summary->tokens_out = routes.tokens;
  routes.summary->dispatched = 0;
  routes.summary->rank = context.rank;
  routes.summary->ranks = static_cast<std::int16_t>(context.ranks);
  routes.summary->nodes = static_cast<std::int16_t>(context.nodes());
  routes.summary->id = context.identity + call.epoch();
}

}  // namespace detail

/// All blocks mark routes, and the last goes on alone. If rows must be dropped it goes round a
/// second time, which the ranks count as a call of its own.
template <Block B, Variant V>
SHUTTLE_HD void run_plan(const B& block, const Context<V>& context, const PlanArgs& args,
                         PlanScratch<V>& scratch) {
  State& state = context.state();
  const Routes& routes = args.routes;
  SHUTTLE_NO_UNROLL
  for (bool dropping = false;; dropping = true) {
    const Call call(context, Operation::kPlan);
    detail::mark_routes(block, context, args, scratch, dropping);
    if (dropping) {
      block.sync();
    } else if (!ends_last(block, state)) {
      return;
    }
    if (is_leader(block) && args.overflowed != nullptr) *args.overflowed = dropping;
    if (is_leader(block) && args.overflowed_here != nullptr)  // The summary is the first round's.
      *args.overflowed_here =
          dropping && routes.summary->rows_used > detail::rows_kept_by(args.header);
    if (!detail::exchange_counts(block, call, args, scratch)) {
      invalidate_routes(block, context.rank, routes);
      if (is_leader(block)) hold_stream(context);
      return;
    }

    bool fits = detail::sum_counts(block, call, routes, scratch);
    if (context.spans_nodes()) detail::count_rdma_tokens(block, call, routes);
    if (routes.expert_major) fits = detail::place_experts(block, call, routes, scratch);
    // Only a peer's wrong counts can overflow twice, and the dispatch refuses those.
    if (block.all(fits || dropping)) {
      if (args.plan_number != 0) detail::report_counts(block, context, args);
      if (is_leader(block)) detail::summarise(call, routes, scratch);
      if (is_leader(block)) state.epoch = call.epoch();
      return;
    }
    detail::find_dropped(block, call, routes, scratch);
    if (is_leader(block) && !SHUTTLE_FAULT(second_exchange_in_the_same_epoch))
      state.epoch = call.epoch();
    block.sync();
  }
}

}  // namespace shuttle::protocol::throughput
