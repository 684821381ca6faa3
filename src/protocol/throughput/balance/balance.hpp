// A balance plan's first stage: count each expert's rows, exchange the counts, choose the replicas.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/base/vector_access.hpp"
#include "protocol/sync/handshake.hpp"
#include "protocol/throughput/balance/planner.hpp"
#include "protocol/throughput/balance/token_marks.hpp"

namespace shuttle::protocol::throughput {
namespace detail {

template <ThreadGroup T>
SHUTTLE_HD void count_run(const T& group, State& state, const BalanceArgs& args,
                          PerExpert<std::uint32_t>& words, int run) {
  const int experts = args.ids.placement.experts;
  std::int32_t* rows = args.tables.runs + std::int64_t{run} * experts;
  bool first = true;
  for (TokenMarks marks(args, words, run); marks.has_chunk(); marks.next_chunk(), first = false) {
    marks.mark_chunk(group,
                     [&](int entry, std::int64_t id) { return args.ids.expert(state, entry, id); });
    for (const int expert : strided(group, experts))
      rows[expert] = (first ? 0 : rows[expert]) + marks.rows(expert);
  }
}

/// Turns the runs' counts into prefix sums, and gives each expert's total.
template <ThreadGroup T>
SHUTTLE_HD void scan_runs(const T& group, const BalanceArgs& args,
                          PerExpert<std::uint32_t>& totals) {
  const int experts = args.ids.placement.experts;
  for (const int expert : strided(group, experts)) {
    const auto in_run = [&](int run) -> auto& { return args.tables.runs[run * experts + expert]; };
    std::array<std::int32_t, kTokenRuns> rows{};  // All are loaded before the first store.
    SHUTTLE_UNROLL
    for (int run = 0; run < kTokenRuns; ++run) rows[run] = run < args.runs ? in_run(run) : 0;
    std::int32_t total = 0;
    SHUTTLE_UNROLL
    for (int run = 0; run < kTokenRuns; ++run) {
      if (run < args.runs) in_run(run) = total;
      total += rows[run];
    }
    totals[expert] = total;
  }
}

/// Writes those totals after this call's headers.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void write_loads(const T& group, const Call<V>& call, int experts,
                            const PerExpert<std::uint32_t>& totals) {
  const Context<V>& context = call.context();
  for (const int expert : strided(group, experts)) {
    const auto total = static_cast<std::int32_t>(totals[expert]);
    if (context.spans_nodes()) {
      call.header_message(context.rank).counts()[expert] = total;
      continue;
    }
    for (const int step : range(context.ranks))
      call.header_message(context.rank, context.staggered(step)).counts()[expert] = total;
  }
}

/// Leaves each expert's tiles in `scratch`. False if a count is out of range, and the call fails.
template <ThreadGroup T, Variant V>
SHUTTLE_HD bool sum_loads(const T& group, const Call<V>& call, const BalanceArgs& args,
                          BalanceScratch<V>& scratch) {
  const Context<V>& context = call.context();
  // The planner takes any more rows of one expert for this many, and its last replica gets them.
  const auto saturated = [](std::int64_t rows) {
    return static_cast<std::uint32_t>(min<std::int64_t>(rows, INT32_MAX));
  };
  int culprit = -1;
  for (const int expert : strided(group, args.ids.placement.experts)) {
    std::int64_t total = 0;
    pipeline<8>(
        SingleThread{}, context.ranks,
        [&](int source) { return call.header_message(source).counts()[expert]; },
        [&](int source, std::int32_t rows) {
          if (rows < 0 || rows > kMaxTokens) culprit = source;
          if (source == (SHUTTLE_FAULT(places_counted_for_each_rank) ? 0 : context.rank))
            args.tables.earlier_ranks[expert] = static_cast<std::int32_t>(saturated(total));
          total += rows;
        });
    scratch.words[expert] = ceil_div<std::uint32_t>(saturated(total), args.alignment);
    scratch.first_replica[expert] = kNoReplica;
  }
  if (culprit >= 0) call.reject(culprit);
  return group.all(culprit < 0);
}

template <Block B, Variant V>
SHUTTLE_HD void choose_replicas(const B& block, const Context<V>& context, const BalanceArgs& args,
                                BalanceScratch<V>& scratch) {
  const Placement& placement = args.physical.placement;
  for (const int rank : strided(block, context.ranks)) {
    const std::uint32_t* tiles = scratch.words.data() + placement.first(rank);
    const int experts = placement.count(rank);
    std::int64_t load = 0;
    for (int local = 0; local < experts; ++local) load += tiles[local];
    scratch.load[rank] = load;
    scratch.borrowed[rank] = 0;
    if (args.rows_before != nullptr) args.rows_before[rank] = load * args.alignment;
  }
  block.sync();
  // A rank's tokens go to every node, so it plans them all.
  for (int node = warp_in_block(block); node < context.nodes(); node += warps_in_block(block))
    Planner(block.warp(), context, args, scratch, node).run();
  block.sync();
}

/// Gives each replica its slot. A dispatch delivers rows by source and token, so a rank's slots
/// hold their experts by ascending id.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void fill_slots(const T& group, const BalanceArgs& args,
                           const BalanceScratch<V>& scratch) {
  const int slots = args.physical.replicas;
  for (const int index : strided(group, args.physical.slots())) {
    const int rank = index / slots;
    const Replica* of_rank = args.tables.replicas + rank * slots;
    Replica& replica = args.tables.replicas[index];
    if (index - rank * slots >= scratch.borrowed[rank]) {
      replica.expert = args.experts_out[index] = kNoExpert;
      continue;
    }
    int slot = 0;
    for (int other = 0; other < scratch.borrowed[rank]; ++other)
      slot += of_rank[other].expert < replica.expert ? 1 : 0;
    if (SHUTTLE_FAULT(slots_in_the_order_of_choice)) slot = index - rank * slots;
    replica.physical_id = args.physical.of_slot(rank, slot);
    args.experts_out[rank * slots + slot] = replica.expert;
  }
}

template <ThreadGroup T, Variant V>
SHUTTLE_HD void record_plan(const T& group, const Call<V>& call, const BalanceArgs& args,
                            const BalanceScratch<V>& scratch) {
  const Context<V>& context = call.context();
  for (const int expert : strided(backwards(group), args.ids.placement.experts))
    args.tables.first_replica[expert] = scratch.first_replica[expert];
  for (const int rank : strided(backwards(group), args.rows_after == nullptr ? 0 : context.ranks))
    args.rows_after[rank] = scratch.load[rank] * args.alignment;
  if (!is_leader(backwards(group))) return;
  const int borrowed = scratch.borrowed[context.rank];
  *args.tables.weights.summary = {.id = context.identity + call.epoch(),
                                  .rank = context.rank,
                                  .ranks = static_cast<std::int16_t>(context.ranks),
                                  .nodes = static_cast<std::int16_t>(context.nodes()),
                                  .tokens_out = args.tables.weights.tokens,
                                  .tokens_in = borrowed,
                                  .rows_in = borrowed,
                                  .rows_used = borrowed,
                                  .max_tokens = args.physical.first_slot,
                                  .dispatched = 0};
}

/// What a failed call leaves: -1 in every output, and a plan that no later call accepts.
template <ThreadGroup T>
SHUTTLE_HD void invalidate_balance(const T& group, const BalanceArgs& args) {
  const int ranks = args.physical.placement.ranks;
  fill(group, args.ids_out.data, args.ids_out.wide ? 8 : 4, 0, args.ids.entries(), kPoison);
  fill(group, args.experts_out, 4, 0, args.physical.slots(), kPoison);
  fill(group, args.rows_before, 8, 0, ranks, kPoison);
  fill(group, args.rows_after, 8, 0, ranks, kPoison);
  if (is_leader(group)) *args.tables.weights.summary = {};
}

/// False if the call has failed.
template <Block B, Variant V>
SHUTTLE_HD bool exchange_loads(const B& block, const Call<V>& call, const BalanceArgs& args,
                               BalanceScratch<V>& scratch) {
  const int experts = args.ids.placement.experts;
  bool failed = false;
  if (is_leader(backwards(block))) {  // Its trips to memory overlap those of the scan.
    args.ids.report(call);
    failed = call.failed();
  }
  scan_runs(block, args, scratch.words);
  // A failed rank's epoch has stopped, so its header slot may be one that a peer still reads.
  if (block.all(!failed)) write_loads(block, call, experts, scratch.words);
  return handshake(block, call, args.header, args.call_record, /*posts_header=*/true, experts);
}

}  // namespace detail

/// All blocks count, and the last goes on alone.
template <Block B, Variant V>
SHUTTLE_HD void run_balance(const B& block, const Context<V>& context, const BalanceArgs& args,
                            BalanceScratch<V>& scratch) {
  const Call call(context, Operation::kBalance);
  State& state = context.state();
  for (int run = block.index(); run < args.runs; run += block.count())
    detail::count_run(block, state, args, scratch.words, run);
  if (!ends_last(block, state)) return;

  if (!detail::exchange_loads(block, call, args, scratch) ||
      !detail::sum_loads(block, call, args, scratch)) {
    detail::invalidate_balance(block, args);
    if (is_leader(block)) hold_stream(context);
    return;
  }
  detail::choose_replicas(block, context, args, scratch);
  detail::fill_slots(block, args, scratch);
  detail::record_plan(block, call, args, scratch);
  if (is_leader(block) && !SHUTTLE_FAULT(balance_keeps_its_epoch)) state.epoch = call.epoch();
}

}  // namespace shuttle::protocol::throughput
