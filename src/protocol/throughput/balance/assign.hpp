// A balance plan's second stage, which is local. It gives each token the physical ids of its
// experts, and writes the routes on which the weights travel.
#pragma once

#include <cstdint>

#include "protocol/throughput/balance/token_marks.hpp"

namespace shuttle::protocol::throughput {

template <Variant V>
struct AssignScratch {
  PerExpert<std::uint32_t> words;
  PerExpert<std::uint32_t> first_place;  // Of each expert's rows in the chunk.
  PerExpert<std::int16_t> first_replica;
};

namespace detail {

/// The physical expert that takes the row at `place` of an expert that has replicas.
SHUTTLE_HD int physical_id(const BalanceArgs& args, int expert, int first_replica,
                           std::uint32_t place) {
  int id = args.physical.on_owner(expert);
  for (int index = first_replica; index != kNoReplica;) {
    const Replica replica = args.tables.replicas[index];
    if (place < replica.first_place) break;
    id = replica.physical_id;
    index = replica.next;
  }
  return id;
}

/// Only the rows of experts that have replicas need their places. The others get their ids while
/// those are marked.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void assign_run(const T& group, const BalanceArgs& args, AssignScratch<V>& scratch,
                           int run) {
  const Placement& placement = args.physical.placement;
  const BalanceTables& tables = args.tables;
  bool none_lent = true;
  for (const int expert : strided(group, placement.experts)) {
    scratch.first_place[expert] = static_cast<std::uint32_t>(tables.earlier_ranks[expert]) +
                                  tables.runs[run * placement.experts + expert];
    scratch.first_replica[expert] = tables.first_replica[expert];
    none_lent &= scratch.first_replica[expert] == kNoReplica;
  }
  none_lent = group.all(none_lent);
  const auto is_lent = [&](std::int64_t id) {
    return placement.holds(id) && scratch.first_replica[id] != kNoReplica;
  };
  for (TokenMarks marks(args, scratch.words, run); marks.has_chunk(); marks.next_chunk()) {
    marks.mark_chunk(group, [&](int entry, std::int64_t id) {
      const auto expert = static_cast<int>(id);
      if (is_lent(id)) return expert;
      args.ids_out.set(entry, placement.holds(id) ? args.physical.on_owner(expert) : kNoExpert);
      return kNoExpert;
    });
    if (none_lent) continue;
    marks.for_each_id(group, [&](int entry, std::int64_t id) {
      if (!is_lent(id)) return;
      const auto expert = static_cast<int>(id);
      const std::uint32_t place = scratch.first_place[expert] + marks.rows_before(entry, expert);
      args.ids_out.set(entry, physical_id(args, expert, scratch.first_replica[expert], place));
    });
    group.sync();  // Every thread has read this chunk's first places.
    for (const int expert : strided(group, marks.is_last_chunk() ? 0 : placement.experts))
      scratch.first_place[expert] += marks.rows(expert);
  }
}

/// Calls `use` with each expert that `rank` borrows.
template <typename Use>
SHUTTLE_HD void for_each_borrowed(const BalanceArgs& args, int rank, Use use) {
  const int slots = args.physical.replicas;
  pipeline(
      SingleThread{}, slots, [&](int i) { return args.tables.replicas[rank * slots + i].expert; },
      [&](int /*i*/, int expert) {
        if (expert != kNoExpert) use(expert);
      });
}

/// Fills in what a plan of the weights' dispatch would, which here needs no exchange. No expert
/// leaves its node, so no node is a target. The loops start on different warps, so that their loads
/// overlap.
template <Block B, Variant V>
SHUTTLE_HD void route_weights(const B& block, const Context<V>& context, const BalanceArgs& args) {
  const Placement& placement = args.physical.placement;
  const BalanceTables& tables = args.tables;
  const Routes& routes = tables.weights;
  const int ranks = context.ranks;
  const int first_own = placement.first(context.rank);

  for (const int i : strided(block, ranks * ranks)) {
    const int end = placement.first(i / ranks + 1);
    int rows = 0;
    for_each_borrowed(args, i % ranks, [&](int expert) { rows += expert < end ? 1 : 0; });
    routes.source_ends[i] = rows;
  }
  const int targets = routes.by_rank.targets;
  for (const int i : strided(middle_half(block), routes.tiles() * targets)) {
    const int first = i / targets * kTileTokens;
    Tile tile{};
    const auto add = [&](int expert) {
      const int token = expert - first_own;
      if (token < 0 || token >= min(first + kTileTokens, routes.tokens)) return;
      tile.before += token < first ? 1 : 0;
      tile.chosen.word |= token < first ? 0 : 1U << (token - first);
    };
    if (i % targets < ranks) for_each_borrowed(args, i % targets, add);
    routes.by_rank.tiles[i] = tile;
  }
  for (const int node : strided(block, context.spans_nodes() ? context.nodes() : 0))
    routes.tokens_sent[node] = routes.tokens_relayed[node] = 0;

  const auto warp = block.warp();
  for (int i = warps_in_block(block) - 1 - warp_in_block(block); i < ranks;
       i += warps_in_block(block)) {
    const int first = placement.first(i);
    const int lent = compact(
        warp, context.same_node(i) ? placement.count(i) : 0,
        [&](int local) { return tables.first_replica[first + local] != kNoReplica; },
        [&](int index, int local) {
          if (i == context.rank) tables.lent[index] = local;
        });
    if (is_leader(warp)) routes.tokens_into_node[i] = lent;
  }
}

}  // namespace detail

template <Block B, Variant V>
SHUTTLE_HD void run_assign(const B& block, const Context<V>& context, const BalanceArgs& args,
                           AssignScratch<V>& scratch) {
  if (args.tables.weights.summary->id == 0) return;  // The plan has failed.
  for (int job = block.index(); job <= args.runs; job += block.count()) {
    if (job < args.runs) {
      detail::assign_run(block, args, scratch, job);
    } else {
      detail::route_weights(block, context, args);
    }
  }
}

}  // namespace shuttle::protocol::throughput
