#include "support/balance_calls.hpp"

#include <gtest/gtest.h>

namespace shuttle::test {
namespace {

/// For an array that peers never reach.
Place outside_heap(Place place) { return place == Place::kHeap ? Place::kOrdinary : place; }

BalanceInput store_balance_input(Rank& rank, const BalanceCase& reference, Type id_type) {
  const BalanceSpec& spec = reference.spec;
  return {.ids = {rank.store(pack_ids(reference.ids[rank.index()], id_type)), id_type, spec.topk},
          .tokens = spec.tokens[rank.index()],
          .experts = spec.experts,
          .replicas = spec.replicas,
          .alignment = spec.alignment,
          .min_rows = spec.min_rows,
          .max_rows = spec.max_rows};
}

}  // namespace

BalanceCall::BalanceCall(Rank& rank, const BalanceCase& reference, Type id_type, Place place)
    : input(store_balance_input(rank, reference, id_type)),
      rank_(&rank),
      reference_(&reference),
      ids_(rank, "the physical ids",
           input.tokens * input.ids.topk * (id_type == Type::kInt32 ? 4 : 8), outside_heap(place)),
      experts_(rank, "the slots' experts", 4 * reference.slot_experts.size(), outside_heap(place)),
      rows_before_(rank, "rows_before", 8 * reference.rows_before.size(), outside_heap(place)),
      rows_after_(rank, "rows_after", 8 * reference.rows_after.size(), outside_heap(place)),
      memory_(rank, "the balance plan",
              rank.communicator().balance_bytes(input.experts, input.replicas),
              outside_heap(place)),
      handle_memory_(rank, "the handle", rank.communicator().handle_bytes(routing())) {
  output = {ids_.data(), experts_.data<std::int32_t>(), rows_before_.data<std::int64_t>(),
            rows_after_.data<std::int64_t>()};
  memory = memory_.data();
}

void BalanceCall::run() {
  balance = rank_->communicator().plan_balance(input, memory, output, rank_->launch());
}

void BalanceCall::verify() const {
  const BalanceSpec& spec = reference_->spec;
  EXPECT_EQ(balance.physical_experts, spec.ranks() * spec.ids_per_rank());
  EXPECT_EQ(balance.first_slot, spec.first_slot());
  ids_.expect_starts_with(pack_ids(reference_->physical_ids[rank_->index()], input.ids.type));
  experts_.expect_starts_with(to_bytes(reference_->slot_experts));
  if (output.rows_before != nullptr)
    rows_before_.expect_starts_with(to_bytes(reference_->rows_before));
  if (output.rows_after != nullptr)
    rows_after_.expect_starts_with(to_bytes(reference_->rows_after));
  memory_.expect_starts_with({});
}

void BalanceCall::expect_poisoned() const {
  for (const Output& array : {ids_, experts_, rows_before_, rows_after_}) array.expect_poisoned();
}

Routing BalanceCall::routing() const {
  const BalanceSpec& spec = reference_->spec;
  return {.tokens = input.tokens,
          .experts = spec.ranks() * spec.ids_per_rank(),
          .ids = ExpertIds{ids_.data(), input.ids.type, spec.topk},
          .order = Order::kExpertMajor,
          .alignment = spec.alignment};
}

void BalanceCall::expect_rows_of_a_dispatch() const {
  const Handle handle =
      rank_->communicator().plan(routing(), handle_memory_.data(), rank_->launch());
  EXPECT_EQ(handle.rows, reference_->rows_after[rank_->index()]);
}

ExpertCalls::ExpertCalls(Rank& rank, const ExpertCase& reference, Place place)
    : shape(reference.shape),
      rank_(&rank),
      expected_(&reference.ranks[rank.index()]),
      slots_(rank, "the slots", expected_->slots.size(), place),
      sums_(rank, "the gradients' sums", expected_->sums.size(), outside_heap(place)) {
  weights = rank.store(expected_->weights);
  slots = slots_.data();
  gradients = {rank.store(expected_->slot_gradients, place), rank.store(expected_->own_gradients)};
  sums = sums_.data();
}

void ExpertCalls::fetch(const Balance& balance) const {
  rank_->communicator().fetch_weights(balance, shape, weights, slots, rank_->launch());
}

void ExpertCalls::return_gradients(const Balance& balance) const {
  rank_->communicator().return_gradients(balance, shape, gradients, sums, rank_->launch());
}

void ExpertCalls::verify() const {
  slots_.expect_starts_with(expected_->slots);
  sums_.expect_starts_with(expected_->sums);
}

}  // namespace shuttle::test
