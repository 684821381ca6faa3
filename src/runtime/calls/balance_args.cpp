#include "runtime/calls/balance_args.hpp"

#include <algorithm>

#include "protocol/throughput/balance/planner.hpp"
#include "runtime/calls/checks.hpp"
#include "runtime/calls/throughput_args.hpp"

namespace shuttle::runtime {
namespace {

using protocol::throughput::BalanceTables;
using protocol::throughput::PhysicalIds;

PhysicalIds physical_ids(int ranks, int experts, int replicas) {
  kExpertsLimit.check(experts);
  kReplicasLimit.check(replicas);
  const PhysicalIds physical{{experts, ranks}, replicas, protocol::ceil_div(experts, ranks)};
  expect(physical.per_rank() * ranks <= protocol::kMaxExperts, "each of ", ranks, " ranks has ",
         physical.first_slot, " experts and ", replicas, " replicas, which is more than ",
         protocol::kMaxExperts, " in all; ask for fewer replicas");
  return physical;
}

BalanceTables tables_of(const protocol::GroupContext& context, const Balance& balance) {
  const PhysicalIds physical = physical_ids(context.ranks, balance.experts, balance.replicas);
  expect_array("the balance plan's memory", balance.memory, 1, kRowAlignment);
  return BalanceTables::at(balance.memory, physical, context.rank, context.nodes());
}

/// The handle of the dispatch that has this rank's experts as its tokens, and its slots as rows.
Handle weights_handle(const Balance& balance, const BalanceTables& tables,
                      const ExpertShape& shape) {
  const int size = size_of(shape.type);
  expect_range("the number of elements in an expert", shape.elements, 1, kMaxRowBytes / size);
  expect(shape.elements * size % kRowAlignment == 0, "an expert has ", shape.elements * size,
         " bytes; pad it to a multiple of ", kRowAlignment);
  return {.memory = balance.memory, .tokens = tables.weights.tokens, .rows = balance.replicas};
}

}  // namespace

std::size_t balance_bytes(const protocol::GroupContext& context, int experts, int replicas) {
  const PhysicalIds physical = physical_ids(context.ranks, experts, replicas);
  return BalanceTables::at(nullptr, physical, context.rank, context.nodes()).bytes;
}

protocol::throughput::BalanceArgs balance_task(const protocol::GroupContext& context,
                                               const BalanceInput& input, void* memory,
                                               const BalanceOutput& output) {
  using protocol::ceil_div, protocol::throughput::BalanceHeader;
  const auto tokens = static_cast<int>(kTokensLimit.check(input.tokens));
  expect_ids(input.ids, tokens);
  protocol::throughput::BalanceArgs args{};
  args.physical = physical_ids(context.ranks, input.experts, input.replicas);
  args.tables = tables_of(context, {memory, input.experts, input.replicas});
  args.ids = {id_array(input.ids), tokens, input.ids.topk, args.physical.placement};
  args.topk = input.ids.topk;
  args.alignment = static_cast<int>(kAlignmentLimit.check(input.alignment));
  args.run_tokens =
      protocol::round_up(ceil_div(std::max(tokens, 1), protocol::throughput::kTokenRuns),
                         protocol::throughput::kTileTokens);
  args.runs = ceil_div(tokens, args.run_tokens);

  expect_array("the output for ids", output.ids, tokens, size_of(input.ids.type));
  expect(tokens == 0 || output.ids != input.ids.data,
         "the output for ids is the input, which is read twice; pass separate arrays");
  expect_array("the output for the slots' experts", output.experts, 1, 4);
  for (const std::int64_t* rows : {output.rows_before, output.rows_after})
    expect_array("an output for the ranks' rows", rows, rows == nullptr ? 0 : 1, 8);
  args.ids_out = {output.ids, args.ids.ids.wide};
  args.experts_out = output.experts;
  args.rows_before = output.rows_before;
  args.rows_after = output.rows_after;

  args.header[protocol::Field::kExperts] = input.experts;
  args.header[protocol::Field::kAlignment] = input.alignment;
  args.header[BalanceHeader::kChecksum] = input.checksum;
  args.header[BalanceHeader::kReplicas] = input.replicas;
  args.header[BalanceHeader::kMinRows] = kMinRowsLimit.check(input.min_rows);
  args.header[BalanceHeader::kMaxRows] = input.max_rows ? kMaxRowsLimit.check(*input.max_rows) : -1;
  args.call_record = {tokens,        0,
                      input.experts, static_cast<std::uint16_t>(input.ids.topk),
                      Type{},        protocol::Operation::kBalance};
  return args;
}

protocol::throughput::DispatchArgs fetch_task(const protocol::GroupContext& context,
                                              const Heap& heap, const Balance& balance,
                                              const ExpertShape& shape, const void* own,
                                              void* slots) {
  const BalanceTables tables = tables_of(context, balance);
  const Handle handle = weights_handle(balance, tables, shape);
  expect_array("the array of this rank's experts", own, handle.tokens, kRowAlignment);
  expect_array("the output for the slots", slots, handle.rows, kRowAlignment);
  auto args = dispatch_task(
      context, heap, handle,
      {.x = own, .hidden = shape.elements, .type = shape.type, .backward = shape.backward},
      {.x = slots, .clear_spare_rows = true});
  args.sent_tokens = tables.lent;
  args.batch = 1;
  return args;
}

protocol::throughput::CombineArgs return_task(const protocol::GroupContext& context,
                                              const Heap& heap, const Balance& balance,
                                              const ExpertShape& shape,
                                              const WeightGradients& gradients, void* sums) {
  const Handle handle = weights_handle(balance, tables_of(context, balance), shape);
  expect(shape.type <= Type::kFloat32, "the gradients are ", name_of(shape.type),
         ", which cannot be summed; pass bfloat16, float16 or float32");
  expect_array("the array of the slots' gradients", gradients.slots, handle.rows, kRowAlignment);
  expect_array("the array of this rank's own gradients", gradients.own,
               gradients.own == nullptr ? 0 : handle.tokens, kRowAlignment);
  return combine_task(context, heap, handle,
                      {.x = gradients.slots,
                       .hidden = shape.elements,
                       .type = shape.type,
                       .biases = {gradients.own}},
                      {.x = sums});
}

std::int64_t balanced_rows_for(const BalanceShape& shape) {
  const std::int64_t tokens =
      kRanksLimit.check(shape.ranks) *
      Limit{"max_tokens", kTokensLimit.min, kTokensLimit.max}.check(shape.max_tokens);
  expect(shape.ranks_per_node > 0 && shape.ranks % shape.ranks_per_node == 0, "ranks_per_node is ",
         shape.ranks_per_node, "; give a divisor of the ", shape.ranks, " ranks");
  kTopKLimit.check(shape.topk);
  kAlignmentLimit.check(shape.alignment);
  const int local = physical_ids(shape.ranks, shape.experts, shape.replicas).first_slot;
  // Every token may choose all that it can of those ranks' experts, and each may have padding.
  const auto tiles_of = [&](int ranks) {
    const std::int64_t experts = std::min(local * ranks, shape.experts);
    const std::int64_t rows = tokens * std::min<std::int64_t>(shape.topk, experts);
    return (rows + std::min(rows, experts) * (shape.alignment - 1)) / shape.alignment;
  };
  const std::int64_t balanced = protocol::throughput::most_tiles(
      tiles_of(shape.ranks_per_node), shape.ranks_per_node, local, shape.replicas);
  return std::min(balanced, tiles_of(1)) * shape.alignment;
}

}  // namespace shuttle::runtime
