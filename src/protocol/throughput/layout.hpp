// The local stage that counts where a rank's tokens go.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/sync/check_ids.hpp"

namespace shuttle::protocol::throughput {

/// With null outputs the stage only checks the ids.
struct LayoutArgs {
  CheckedIds ids;
  std::int32_t* tokens_per_rank;
  std::int32_t* tokens_per_expert;
  bool* token_in_rank;
  std::int32_t* tokens_per_node;
};

template <Variant V>
struct LayoutScratch {
  std::array<std::int32_t, V::kRanks> tokens_per_rank;
  std::array<std::int32_t, V::kNodes> tokens_per_node;
  PerExpert<std::int32_t> tokens_per_expert;
};

namespace detail {

inline constexpr int kMaskRanks = 64;

/// A bit for each of the token's ranks from `first` on. The first pass also counts its experts.
template <Variant V>
SHUTTLE_HD std::uint64_t ranks_of(State& state, const LayoutArgs& args, LayoutScratch<V>& scratch,
                                  int token, int first) {
  std::uint64_t mask = 0;
  for (int entry = token * args.ids.topk; entry < (token + 1) * args.ids.topk; ++entry) {
    const int expert = args.ids.expert(state, entry, args.ids.ids[entry]);
    if (expert == kNoExpert) continue;
    if (first == 0) tally(scratch.tokens_per_expert[expert]);
    const int bit = args.ids.placement.owner(expert) - first;
    mask |= bit >= 0 && bit < kMaskRanks ? std::uint64_t{1} << bit : 0;
  }
  return mask;
}

template <Variant V>
SHUTTLE_HD void count_token(const Context<V>& context, const LayoutArgs& args,
                            LayoutScratch<V>& scratch, int token) {
  int counted_node = -1;
  for (int first = 0; first < context.ranks; first += kMaskRanks) {
    const std::uint64_t mask = ranks_of(context.state(), args, scratch, token, first);
    if (args.token_in_rank == nullptr) return;
    for (int rank = first; rank < min(first + kMaskRanks, context.ranks); ++rank) {
      const bool chosen = (mask >> (rank - first) & 1U) != 0;
      args.token_in_rank[static_cast<std::int64_t>(token) * context.ranks + rank] = chosen;
      if (!chosen) continue;
      tally(scratch.tokens_per_rank[rank]);
      if (args.tokens_per_node == nullptr || context.node_of(rank) == counted_node) continue;
      counted_node = context.node_of(rank);
      tally(scratch.tokens_per_node[counted_node]);
    }
  }
}

/// Moves the rank's totals to an output, and leaves them zero.
template <ThreadGroup T>
SHUTTLE_HD void move_totals(const T& group, int count, Counter<std::int32_t>* totals, bool healthy,
                            std::int32_t* output) {
  for (const int i : strided(group, count)) {
    const int total = totals[i].swap(0);
    output[i] = healthy ? total : 0;
  }
}

}  // namespace detail

template <Block B, Variant V>
SHUTTLE_HD void run_layout(const B& block, const Context<V>& context, const LayoutArgs& args,
                           LayoutScratch<V>& scratch) {
  // A bad id fails the epoch to come: that is the call in which peers would wait for this rank.
  const Call call(context, Operation::kLayout);
  State& state = context.state();
  const int experts = args.ids.placement.experts;

  const int nodes = args.tokens_per_node == nullptr ? 0 : context.nodes();

  for (const int rank : strided(block, context.ranks)) scratch.tokens_per_rank[rank] = 0;
  for (const int node : strided(block, nodes)) scratch.tokens_per_node[node] = 0;
  for (const int expert : strided(block, experts)) scratch.tokens_per_expert[expert] = 0;
  block.sync();
  for (const int token : strided(Grid(block), args.ids.tokens)) {
    detail::count_token(context, args, scratch, token);
  }
  block.sync();
  const bool counts = args.tokens_per_rank != nullptr;
  if (counts) {
    add_tallies(block, context.ranks, scratch.tokens_per_rank.data(), state.tokens_per_rank.data());
    add_tallies(block, nodes, scratch.tokens_per_node.data(), state.tokens_per_node.data());
    add_tallies(block, experts, scratch.tokens_per_expert.data(), state.tokens_per_expert.data());
  }
  if (!ends_last(block, state)) return;

  if (is_leader(block)) args.ids.report(call);
  if (!counts) return;
  const bool healthy = block.all(!call.failed());
  detail::move_totals(block, context.ranks, state.tokens_per_rank.data(), healthy,
                      args.tokens_per_rank);
  detail::move_totals(block, nodes, state.tokens_per_node.data(), healthy, args.tokens_per_node);
  detail::move_totals(block, experts, state.tokens_per_expert.data(), healthy,
                      args.tokens_per_expert);
  if (healthy) return;
  if (is_leader(block)) hold_stream(context);
  for (const auto i : strided(block, static_cast<std::int64_t>(args.ids.tokens) * context.ranks)) {
    args.token_in_rank[i] = false;
  }
}

}  // namespace shuttle::protocol::throughput
