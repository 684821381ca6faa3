// As throughput_args.hpp, for the calls in which no peer takes part.
#pragma once

#include "backend/executor.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::runtime {

protocol::throughput::LayoutArgs layout_task(const protocol::GroupContext& context,
                                             const ExpertIds& ids, std::int64_t tokens, int experts,
                                             const LayoutOutput& output);

protocol::throughput::ListExpertsArgs list_experts_task(const RoutingMap& map,
                                                        const ExpertLists& lists);

protocol::throughput::SpreadWeightsArgs spread_weights_task(const protocol::GroupContext& context,
                                                            const Handle& handle,
                                                            const float* weights, float* probs);

}  // namespace shuttle::runtime
