// Checks a public call's arguments and turns them into a stage's. These throw a BadArgument before
// anything has been sent.
#pragma once

#include "backend/executor.hpp"
#include "runtime/heap.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::runtime {

protocol::throughput::Routes routes_of(const protocol::GroupContext& context, const Handle& handle);

protocol::throughput::RouteShape route_shape(const protocol::GroupContext& context,
                                             const Routing& routing);

protocol::throughput::PlanArgs plan_task(const protocol::GroupContext& context,
                                         const Routing& routing, void* memory);

protocol::throughput::DispatchArgs dispatch_task(const protocol::GroupContext& context,
                                                 const Heap& heap, const Handle& handle,
                                                 const DispatchInput& input,
                                                 const DispatchOutput& output);

protocol::throughput::CombineArgs combine_task(const protocol::GroupContext& context,
                                               const Heap& heap, const Handle& handle,
                                               const CombineInput& input,
                                               const CombineOutput& output);

}  // namespace shuttle::runtime
