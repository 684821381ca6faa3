// The local stage that turns a routing map, with a column for each expert, into top-k slots.
#pragma once

#include <cstdint>

#include "protocol/base/expert_placement.hpp"
#include "protocol/sync/call.hpp"

namespace shuttle::protocol::throughput {

struct ListExpertsArgs {
  int tokens;
  int experts;
  int topk;
  const bool* chosen;
  const float* probs;  // Null if there are no weights.
  std::int64_t* ids;
  float* weights;
};

/// A warp takes a token at a time.
template <Block B, Variant V>
SHUTTLE_HD void run_list_experts(const B& block, const Context<V>& context,
                                 const ListExpertsArgs& args) {
  const auto warp = block.warp();
  for (const int token : Stride<int>{warp_index(block), args.tokens, warp_count(block)}) {
    const std::int64_t row = std::int64_t{token} * args.experts;
    const auto write = [&](int slot, int expert) {
      if (slot >= args.topk) return;
      const std::int64_t entry = std::int64_t{token} * args.topk + slot;
      args.ids[entry] = expert;
      if (args.probs != nullptr) args.weights[entry] = expert < 0 ? 0 : args.probs[row + expert];
    };
    const int count =
        compact(warp, args.experts, [&](int expert) { return args.chosen[row + expert]; }, write);
    for (const int slot : strided(warp, args.topk - count)) write(count + slot, kNoExpert);
    if (count <= args.topk || !is_leader(warp)) continue;
    // This fails the plan to come: that is the call in which peers would wait for this rank.
    Call(context, Operation::kPlan)
        .raise({.cause = Cause::kTooManyExperts,
                .culprit = context.rank,
                .token = token,
                .value = count,
                .expected = args.topk});
  }
}

}  // namespace shuttle::protocol::throughput
