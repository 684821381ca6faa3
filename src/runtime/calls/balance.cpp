#include "runtime/calls/balance.hpp"

#include "runtime/calls/checks.hpp"
#include "runtime/calls/inputs.hpp"
#include "runtime/calls/outputs.hpp"

namespace shuttle::runtime {
namespace {

Sizes balance_sizes(const Communicator& communicator, int experts, int replicas) {
  Sizes sizes = sizes_of(communicator, experts);
  sizes.replicas = replicas;
  sizes.route_words = static_cast<std::int64_t>(communicator.balance_bytes(experts, replicas) / 4);
  return sizes;
}

Balance open_balance(Framework& framework, const TensorBalance& balance, const Sizes& sizes) {
  const TensorRef memory =
      take(framework, "the balance plan", balance.memory, {sizes.route_words}, {DType::kInt32});
  return {memory.data, balance.experts, balance.replicas};
}

}  // namespace

BalanceResult plan_balance(const TensorCall& call, Object ids, BalanceInput input) {
  Framework& framework = call.framework;
  const TensorRef checked = take_ids(framework, ids, {kAnySize, kAnySize});
  input.ids = checked.ids();
  input.tokens = kTokensLimit.check(checked.shape[0]);
  Sizes sizes = balance_sizes(call.communicator, input.experts, input.replicas);
  sizes.tokens = input.tokens;
  sizes.topk = input.ids.topk;
  const BalanceResult result{allocate(framework, outputs::kRoutes, sizes),
                             allocate(framework, outputs::kPhysicalIds, sizes, checked),
                             allocate(framework, outputs::kSlotExperts, sizes),
                             allocate(framework, outputs::kRankRows, sizes),
                             allocate(framework, outputs::kRankRows, sizes)};
  call.unlocked([&] {
    std::ignore = call.communicator.plan_balance(
        input, result.memory.data,
        {result.ids.data, result.experts.as<std::int32_t>(), result.rows_before.as<std::int64_t>(),
         result.rows_after.as<std::int64_t>()},
        call.launch);
  });
  return result;
}

TensorRef fetch_weights(const TensorCall& call, const TensorBalance& balance, Object own,
                        Object out, bool backward) {
  Framework& framework = call.framework;
  Sizes sizes = balance_sizes(call.communicator, balance.experts, balance.replicas);
  const Balance opened = open_balance(framework, balance, sizes);
  const TensorRef weights =
      take(framework, "the tensor of weights", own, {sizes.local_experts, kAnySize});
  sizes.hidden = weights.shape[1];
  const TensorRef slots = out == nullptr
                              ? allocate(framework, outputs::kSlots, sizes, weights)
                              : take(framework, "out", out, {sizes.replicas, sizes.hidden},
                                     {weights.dtype}, Access::kWritten);
  expect(slots.item_bytes == weights.item_bytes, "out has another dtype than the weights; pass ",
         framework.dtype_name(weights.dtype, weights.object));
  call.unlocked([&] {
    call.communicator.fetch_weights(opened, {weights.hidden(), weights.type(), backward},
                                    weights.data, slots.data, call.launch);
  });
  return slots;
}

TensorRef return_gradients(const TensorCall& call, const TensorBalance& balance, Object slots,
                           Object own) {
  Framework& framework = call.framework;
  Sizes sizes = balance_sizes(call.communicator, balance.experts, balance.replicas);
  const Balance opened = open_balance(framework, balance, sizes);
  const TensorRef borrowed =
      take(framework, "the slots' gradient", slots, {sizes.replicas, kAnySize}, kSumDTypes);
  sizes.hidden = borrowed.shape[1];
  const TensorRef kept = take(framework, "this rank's own gradient", own,
                              {sizes.local_experts, sizes.hidden}, {borrowed.dtype});
  const TensorRef sums = allocate(framework, outputs::kExpertGradients, sizes, borrowed);
  call.unlocked([&] {
    call.communicator.return_gradients(opened, {sizes.hidden, borrowed.type()},
                                       {borrowed.data, kept.data}, sums.data, call.launch);
  });
  return sums;
}

}  // namespace shuttle::runtime
