// Stores a throughput case's arguments, makes its calls and compares their results.
#include "support/calls.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

namespace shuttle::test {
namespace {

constexpr std::size_t kWord = 4;  // The size of an int32 or a float.

void expect_prefix(const char* name, const Bytes& actual, const Bytes& expected) {
  ASSERT_GE(actual.size(), expected.size()) << name;
  if (expected.empty() || std::memcmp(actual.data(), expected.data(), expected.size()) == 0) return;
  const auto [wanted, found] = std::ranges::mismatch(expected, actual);
  ADD_FAILURE() << name << ": byte " << wanted - expected.begin() << " of " << expected.size()
                << " is " << std::to_integer<int>(*found) << ", not "
                << std::to_integer<int>(*wanted);
}

void expect_words(const Device& device, const char* name, const std::int32_t* actual,
                  const std::vector<std::int32_t>& expected) {
  expect_prefix(name, device.download(actual, expected.size() * kWord), to_bytes(expected));
}

ExpertIds store_ids(Rank& rank, const RoutingCase& reference) {
  const RoutingSpec& spec = reference.spec;
  return {rank.store(pack_ids(reference.ranks[rank.index()].ids, spec.id_type)), spec.id_type,
          spec.topk};
}

std::size_t rows_held(const Rank& rank, const RoutingCase& routing) {
  return routing.ranks[rank.index()].rows_held;
}

Routing store_routing(Rank& rank, const RoutingCase& reference) {
  const RoutingSpec& spec = reference.spec;
  const RankRouting& mine = reference.ranks[rank.index()];
  Routing routing{.tokens = spec.tokens[rank.index()],
                  .experts = spec.experts,
                  .ids = store_ids(rank, reference),
                  .order = spec.order,
                  .alignment = spec.alignment};
  if (spec.spare_rows || spec.drops(rank.index())) routing.max_rows = mine.rows_held;
  if (spec.drops(rank.index())) routing.overflow = Overflow::kDrop;
  if (spec.route_by == RouteBy::kOwnMask) {
    routing.token_in_rank = reinterpret_cast<const bool*>(rank.store(to_bytes(mine.token_in_rank)));
  }
  return routing;
}

std::int64_t column_stride(const OutputSpec& output, std::int64_t rows) {
  return output.column_padding ? rows + *output.column_padding : 0;
}

}  // namespace

Output::Output(Rank& rank, const char* name, std::size_t bytes, Place place)
    : device_(&rank.device()),
      name_(name),
      bytes_(bytes),
      guard_bytes_(place == Place::kExact ? 0 : kGuardBytes),
      start_(rank.store(Bytes(bytes + 2 * guard_bytes_, kBlank), place)) {}

Bytes Output::read() const {
  const Bytes all = device_->download(start_, bytes_ + 2 * guard_bytes_);
  const auto first = all.begin() + guard_bytes_;
  const auto last = all.end() - guard_bytes_;
  const Bytes guard(guard_bytes_, kBlank);
  EXPECT_TRUE(Bytes(all.begin(), first) == guard) << name_ << ": written before its start";
  EXPECT_TRUE(Bytes(last, all.end()) == guard) << name_ << ": written beyond its end";
  return {first, last};
}

void Output::expect_starts_with(const Bytes& expected) const {
  expect_prefix(name_, read(), expected);
}

void Output::expect_poisoned() const { expect_starts_with(Bytes(bytes_, std::byte{0xff})); }

PlanCall::PlanCall(Rank& rank, const RoutingCase& reference)
    : routing(store_routing(rank, reference)),
      rank_(&rank),
      reference_(&reference),
      tokens_per_rank_(rank, "tokens_per_rank", reference.spec.ranks() * kWord),
      tokens_per_expert_(rank, "tokens_per_expert", reference.spec.experts * kWord),
      token_in_rank_(rank, "token_in_rank", routing.tokens * reference.spec.ranks()),
      tokens_per_node_(rank, "tokens_per_node",
                       reference.spec.ranks_per_node ? reference.spec.nodes() * kWord : 0),
      token_rows_(rank, "token_rows", rows_held(rank, reference) * reference.spec.topk * kWord),
      overflowed_(rank, "overflowed", reference.spec.room_percent.empty() ? 0 : 1),
      memory_(rank, "the handle", rank.communicator().handle_bytes(routing)) {
  routing.overflowed = overflowed_.data<bool>();
}

void PlanCall::run() {
  Communicator& communicator = rank_->communicator();
  if (reference_->spec.route_by == RouteBy::kLayout) {
    const LayoutOutput layout{tokens_per_rank_.data<std::int32_t>(),
                              tokens_per_expert_.data<std::int32_t>(), token_in_rank_.data<bool>(),
                              tokens_per_node_.data<std::int32_t>()};
    communicator.layout(routing.ids.value_or(ExpertIds{}), routing.tokens, routing.experts, layout,
                        rank_->launch());
    routing.token_in_rank = layout.token_in_rank;
    if (reference_->spec.room_percent.empty()) routing.tokens_per_expert = layout.tokens_per_expert;
  }
  handle = communicator.plan(routing, memory_.data(), rank_->launch());
  if (reference_->spec.expert_major()) handle.token_rows = token_rows_.data<std::int32_t>();
}

void PlanCall::verify() const {
  const RankRouting& expected = reference_->ranks[rank_->index()];
  if (reference_->spec.route_by == RouteBy::kLayout) {
    tokens_per_rank_.expect_starts_with(to_bytes(expected.tokens_per_rank));
    tokens_per_expert_.expect_starts_with(to_bytes(expected.tokens_per_expert));
    token_in_rank_.expect_starts_with(to_bytes(expected.token_in_rank));
    if (reference_->spec.ranks_per_node) {
      tokens_per_node_.expect_starts_with(to_bytes(expected.tokens_per_node));
    }
  }
  EXPECT_EQ(handle.rows, expected.rows_held);
  EXPECT_EQ(handle.host_counts, routing.max_rows ? std::vector<std::int32_t>() : expected.counts);
  expect_words(rank_->device(), "counts", handle.counts, expected.counts);
  expect_words(rank_->device(), "source_ends", handle.source_ends, reference_->source_ends);
  if (routing.overflowed != nullptr)
    overflowed_.expect_starts_with({static_cast<std::byte>(reference_->overflowed)});
  // The contents of these are the library's own affair, but not their bounds.
  memory_.expect_starts_with({});
  token_rows_.expect_starts_with({});
}

void PlanCall::expect_zero_counts() const {
  const std::vector<std::int32_t> zeros(reference_->ranks[rank_->index()].counts.size());
  expect_words(rank_->device(), "counts", handle.counts, zeros);
}

DispatchCall::DispatchCall(Rank& rank, const RoutingCase& routing, const DispatchCase& reference,
                           Place x_place, Place scales_place)
    : rank_(&rank),
      spec_(&reference.spec),
      expected_(&reference.ranks[rank.index()]),
      rows_(routing.ranks[rank.index()].rows_held),
      column_stride_(column_stride(spec_->output(rank.index()), rows_)),
      expected_ids_(pack_ids(expected_->ids_out, routing.spec.id_type)),
      x_(rank, "dispatched x", rows_ * spec_->row_bytes(), x_place),
      scales_(rank, "dispatched scales",
              std::max(rows_, column_stride_) * spec_->scale_columns() * spec_->scale_bytes(),
              scales_place),
      ids_(rank, "dispatched ids", expected_ids_.size()),
      weights_(rank, "dispatched weights", expected_->weights_out.size() * kWord),
      sources_(rank, "source tokens", expected_->sources_out.size() * kWord),
      gradients_(rank, "the factors' gradients",
                 expected_->combined_rows.empty() ? 0 : rows_ * kWord) {
  const DispatchSpec& spec = reference.spec;
  input = {.x = rank.store(expected_->x), .hidden = spec.hidden, .type = spec.type};
  if (spec.scales) {
    input.scales = Scales{rank.store(expected_->scales), spec.scales->type, spec.scales->columns,
                          spec.scales->row_stride(),
                          spec.scales->column_stride(routing.spec.tokens[rank.index()])};
  }
  if (spec.ids && !routing.spec.expert_major()) input.ids = store_ids(rank, routing);
  if (spec.weights) input.weights = rank.store_floats(expected_->weights);
  input.quantization = spec.quantization;
  if (spec.quantization == Quantization::kNvFp4)
    input.global_scale = rank.store_floats({expected_->global_scale});

  output = {x_.data(), scales_.data(), ids_.data(), weights_.data<float>(),
            sources_.data<std::int32_t>()};
  output.clear_spare_rows = spec.output(rank.index()).clear_spare_rows;
  if (spec.scale_columns() > 0) output.scale_column_stride = column_stride_;
  if (spec.output(rank.index()).factors) {
    output.factors = {rank.store_floats(expected_->factors), rank.store(expected_->combined_rows),
                      gradients_.data<float>()};
  }
}

Bytes DispatchCall::read_scales() const {
  Bytes stored = scales_.read();
  if (column_stride_ == 0) return stored;
  const int columns = spec_->scale_columns();
  const int size = spec_->scale_bytes();
  Bytes by_row(rows_ * columns * size);
  bool gaps_are_blank = true;
  for (int column = 0; column < columns; ++column) {
    const auto scales = row_of(stored, column, column_stride_ * size);
    for (std::int64_t row = 0; row < rows_; ++row)
      std::memcpy(&by_row[(row * columns + column) * size], &scales[row * size], size);
    for (const std::byte byte : scales.subspan(rows_ * size)) gaps_are_blank &= byte == kBlank;
  }
  EXPECT_TRUE(gaps_are_blank) << "dispatched scales: written between columns";
  return by_row;
}

void DispatchCall::run(const Handle& handle) const {
  rank_->communicator().dispatch(handle, input, output, rank_->launch());
}

void DispatchCall::verify() const {
  x_.expect_starts_with(expected_->x_out);
  expect_prefix("dispatched scales", read_scales(), expected_->scales_out);
  gradients_.expect_starts_with(to_bytes(expected_->gradients_out));
  ids_.expect_starts_with(expected_ids_);
  weights_.expect_starts_with(to_bytes(expected_->weights_out));
  sources_.expect_starts_with(to_bytes(expected_->sources_out));
}

void DispatchCall::expect_poisoned() const {
  for (const Output* array : {&x_, &ids_, &weights_, &sources_, &gradients_}) {
    array->expect_poisoned();
  }
  const Bytes scales = read_scales();
  expect_prefix("dispatched scales", scales, Bytes(scales.size(), std::byte{0xff}));
}

CombineCall::CombineCall(Rank& rank, const RoutingCase& routing, const CombineCase& reference,
                         Place place)
    : rank_(&rank),
      expected_(&reference.ranks[rank.index()]),
      rows_(rank.store(expected_->x, place)),
      x_(rank, "combined x", expected_->x_out.size()),
      weights_(rank, "combined weights", expected_->weights_out.size() * kWord) {
  input = {.x = rows_,
           .hidden = reference.spec.hidden,
           .type = reference.spec.type,
           .topk = routing.spec.topk,
           .biases = {rank.store(expected_->first_bias), rank.store(expected_->second_bias)}};
  if (reference.spec.weights) input.weights = rank.store_floats(expected_->weights);
  if (reference.spec.factors) input.factors = rank.store_floats(expected_->factors);
  input.partial_sums = reference.spec.partial_sums;
  if (reference.spec.by_slot) input.order_by = store_ids(rank, routing);
}

void CombineCall::run(const Handle& handle) const {
  rank_->communicator().combine(handle, input, {x_.data(), weights_.data<float>()},
                                rank_->launch());
}

void CombineCall::verify() const {
  rank_->device().upload(rows_, Bytes(expected_->x.size()));
  x_.expect_starts_with(expected_->x_out);
  weights_.expect_starts_with(to_bytes(expected_->weights_out));
}

void CombineCall::expect_poisoned() const {
  x_.expect_poisoned();
  weights_.expect_poisoned();
}

Round Round::prepare(Rank& rank, const RoundCase& reference, Place place) {
  rank.communicator().synchronize();
  rank.barrier();
  Round round{{rank, reference.routing},
              {rank, reference.routing, reference.dispatch, place, place},
              {rank, reference.routing, reference.combine, place}};
  rank.barrier();
  return round;
}

void Round::run_and_verify() {
  plan.run();
  dispatch.run(plan.handle);
  combine.run(plan.handle);
  combine.verify();
  dispatch.verify();
  plan.verify();
}

}  // namespace shuttle::test
