// As throughput_args.hpp, for the low-latency calls. The pending slot and the halves to run are
// left to the caller.
#pragma once

#include "protocol/low_latency/arguments.hpp"
#include "protocol/state/context.hpp"
#include "shuttle/low_latency.hpp"

namespace shuttle::runtime {

std::size_t staging_bytes_for(const StagingShape& shape);

protocol::low_latency::Shape shape_of(int ranks, const LowLatencyHandle& handle);

protocol::low_latency::DispatchArgs low_latency_task(const protocol::GroupContext& context,
                                                     const LowLatencyHandle& handle,
                                                     const LowLatencyDispatchInput& input,
                                                     const LowLatencyDispatchOutput& output);

protocol::low_latency::CombineArgs low_latency_task(const protocol::GroupContext& context,
                                                    const LowLatencyHandle& handle,
                                                    const LowLatencyCombineInput& input,
                                                    const LowLatencyCombineOutput& output);

}  // namespace shuttle::runtime
