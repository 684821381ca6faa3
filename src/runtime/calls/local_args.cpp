#include "runtime/calls/local_args.hpp"

#include "runtime/calls/checks.hpp"
#include "runtime/calls/throughput_args.hpp"

namespace shuttle::runtime {

protocol::throughput::LayoutArgs layout_task(const protocol::GroupContext& context,
                                             const ExpertIds& ids, std::int64_t tokens, int experts,
                                             const LayoutOutput& output) {
  const protocol::throughput::RouteShape shape =
      route_shape(context, {.tokens = tokens, .experts = experts, .ids = ids});
  expect_array("tokens_per_rank", output.tokens_per_rank, context.ranks, 4);
  expect_array("tokens_per_expert", output.tokens_per_expert, experts, 4);
  expect_array("token_in_rank", output.token_in_rank, tokens, 1);
  expect_array("tokens_per_node", output.tokens_per_node, output.tokens_per_node == nullptr ? 0 : 1,
               4);
  return {{id_array(ids), shape.tokens, shape.topk, shape.placement},
          output.tokens_per_rank,
          output.tokens_per_expert,
          output.token_in_rank,
          output.tokens_per_node};
}

protocol::throughput::ListExpertsArgs list_experts_task(const RoutingMap& map,
                                                        const ExpertLists& lists) {
  kTokensLimit.check(map.tokens);
  kExpertsLimit.check(map.experts);
  kTopKLimit.check(lists.topk);
  expect_array("the routing map", map.chosen, map.tokens, 1);
  expect_array("the output for ids", lists.ids, map.tokens, 8);
  const std::int64_t weighted = map.probs == nullptr ? 0 : map.tokens;
  expect_array("the array of probs", map.probs, weighted, 4);
  expect_array("the output for weights", lists.weights, weighted, 4);
  return {static_cast<int>(map.tokens),
          map.experts,
          lists.topk,
          map.chosen,
          map.probs,
          lists.ids,
          lists.weights};
}

protocol::throughput::SpreadWeightsArgs spread_weights_task(const protocol::GroupContext& context,
                                                            const Handle& handle,
                                                            const float* weights, float* probs) {
  expect(handle.order == Order::kExpertMajor,
         "a rank-major handle keeps no expert ids; pass an expert-major one");
  const protocol::throughput::Routes routes = routes_of(context, handle);
  expect_array("the array of weights", weights, handle.tokens, 4);
  expect_array("the output for probs", probs, handle.tokens, 4);
  return {routes.tokens, routes.topk, routes.placement, routes.ids, weights, probs};
}

}  // namespace shuttle::runtime
