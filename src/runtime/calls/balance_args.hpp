// Checks the arguments of a balance plan and of its two transfers, and turns them into a stage's.
// These throw a BadArgument before anything has been sent.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/executor.hpp"
#include "runtime/heap.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::runtime {

std::size_t balance_bytes(const protocol::GroupContext& context, int experts, int replicas);

protocol::throughput::BalanceArgs balance_task(const protocol::GroupContext& context,
                                               const BalanceInput& input, void* memory,
                                               const BalanceOutput& output);

protocol::throughput::DispatchArgs fetch_task(const protocol::GroupContext& context,
                                              const Heap& heap, const Balance& balance,
                                              const ExpertShape& shape, const void* own,
                                              void* slots);

protocol::throughput::CombineArgs return_task(const protocol::GroupContext& context,
                                              const Heap& heap, const Balance& balance,
                                              const ExpertShape& shape,
                                              const WeightGradients& gradients, void* sums);

std::int64_t balanced_rows_for(const BalanceShape& shape);

}  // namespace shuttle::runtime
