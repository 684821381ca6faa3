// The local stage that turns the weights of top-k slots into a table with a column for each expert.
#pragma once

#include <cstdint>

#include "protocol/base/expert_placement.hpp"
#include "protocol/sync/call.hpp"

namespace shuttle::protocol::throughput {

struct SpreadWeightsArgs {
  int tokens;
  int topk;
  Placement placement;
  const std::int16_t* ids;  // The plan's own copy.
  const float* weights;
  float* probs;
};

/// A warp takes a token at a time.
template <Block B, Variant V>
SHUTTLE_HD void run_spread_weights(const B& block, const Context<V>& /*context*/,
                                   const SpreadWeightsArgs& args) {
  const auto warp = block.warp();
  for (const int token : Stride<int>{warp_index(block), args.tokens, warp_count(block)}) {
    float* const row = args.probs + std::int64_t{token} * args.placement.experts;
    for (const int expert : strided(warp, args.placement.experts)) row[expert] = 0;
    warp.sync();  // A weight must land after the zero that another thread wrote in its place.
    for (const int slot : strided(warp, args.topk)) {
      const std::int64_t entry = std::int64_t{token} * args.topk + slot;
      // After a plan that failed, the handle's memory may hold anything.
      if (const int expert = args.ids[entry]; args.placement.holds(expert))
        row[expert] = args.weights[entry];
    }
  }
}

}  // namespace shuttle::protocol::throughput
