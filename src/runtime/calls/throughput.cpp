#include "runtime/calls/throughput.hpp"

#include <algorithm>
#include <utility>

#include "protocol/throughput/routes.hpp"
#include "runtime/calls/checks.hpp"
#include "runtime/calls/inputs.hpp"
#include "runtime/calls/outputs.hpp"

namespace shuttle::runtime {
namespace {

struct CheckedPayload {
  TensorRef x;
  TensorRef scales;
  TensorRef ids;
  TensorRef weights;
  DispatchInput input;
  bool column_major_scales;
};

/// Only the size of a scale matters, but its strides count in elements of that size.
Scales scales_of(Framework& framework, const TensorRef& scales) {
  if (scales.item_bytes > 4) {
    throw BadArgument(concat("the scales have dtype ",
                             framework.dtype_name(scales.dtype, scales.object),
                             "; pass 4 bytes or fewer"));
  }
  const Type same_size = scales.item_bytes == 2 ? Type::kFloat16 : Type::kInt32;
  const std::int64_t columns = scales.shape[1];
  return {scales.data, size_of(scales.type()) == scales.item_bytes ? scales.type() : same_size,
          columns, scales.shape[0] > 1 ? scales.strides[0] : columns, scales.strides[1]};
}

/// `tokens` and `topk` are a handle's, or kAnySize.
CheckedPayload take_payload(Framework& framework, const Payload& payload, std::int64_t tokens,
                            std::int64_t topk) {
  const TensorRef x = take(framework, "x", payload.x, {tokens, kAnySize});
  tokens = x.shape[0];
  const TensorRef ids = take_ids(framework, payload.ids, {tokens, topk});
  const TensorRef weights =
      take_weights(framework, payload.weights, {tokens, ids ? ids.shape[1] : topk});
  const TensorRef scales = take(framework, "the tensor of scales", payload.scales,
                                {tokens, kAnySize}, kAnyDType, Access::kStrided);
  return {x,
          scales,
          ids,
          weights,
          {.x = x.data,
           .hidden = x.hidden(),
           .type = x.type(),
           .scales = scales ? std::optional(scales_of(framework, scales)) : std::nullopt,
           .ids = ids_if_given(ids),
           .weights = if_given<float>(weights),
           .backward = payload.backward,
           .quantization = payload.quantization,
           .global_scale = take_global_scale(framework, payload.global_scale)},
          payload.column_major_scales};
}

Handle open_handle(Framework& framework, const TensorHandle& handle) {
  const auto address = [&](Object tensor, const InputShape& shape) {
    return take(framework, "the handle", tensor, shape, {DType::kInt32}).data;
  };
  return {.memory = address(handle.routes, {kAnySize}),
          .tokens = handle.tokens,
          .experts = handle.experts,
          .topk = handle.topk,
          .order = handle.order,
          .alignment = handle.alignment,
          .rows = handle.rows,
          .token_rows =
              static_cast<std::int32_t*>(address(handle.token_rows, {handle.rows, handle.topk}))};
}

/// Each has a storage of its own, so that a caller can free or save one alone.
ReceivedRows allocate_rows(Framework& framework, const CheckedPayload& payload,
                           const Handle& handle, bool is_new) {
  const bool expert_major = handle.order == Order::kExpertMajor;
  const bool quantises = payload.input.quantization != Quantization::kNone;
  const QuantisedLike quantised(protocol::format_of(payload.input.quantization),
                                payload.x.shape[1]);
  const TensorRef& x = quantises ? quantised.x : payload.x;
  const TensorRef& scales = quantises ? quantised.scales : payload.scales;
  const Sizes sizes{.rows = handle.rows,
                    .hidden = x.shape[1],
                    .scale_columns = scales.shape[1],
                    .topk = handle.topk};
  const auto make = [&](bool wanted, const OutputSpec& spec, const TensorRef& like = {}) {
    return wanted ? allocate(framework, spec, sizes, like) : TensorRef{};
  };
  return {
      make(true, outputs::kX, x),
      make(quantises || payload.scales,
           payload.column_major_scales ? outputs::kColumnMajorScales : outputs::kScales, scales),
      make(payload.ids && !expert_major, outputs::kIds, payload.ids),
      make(bool{payload.weights}, expert_major ? outputs::kRowWeights : outputs::kSlotWeights),
      make(is_new && expert_major, outputs::kTokenRows),
      make(is_new, outputs::kSourceTokens)};
}

DispatchOutput output_of(const ReceivedRows& rows, const CheckedPayload& payload) {
  // DLPack gives no reliable stride for a single column, which is the same in both orders.
  const bool column_major = payload.column_major_scales && rows.scales.shape[1] > 1;
  return {.x = rows.x.data,
          .scales = rows.scales.data,
          .ids = rows.ids.data,
          .weights = rows.weights.as<float>(),
          .source_tokens = rows.source_tokens.as<std::int32_t>(),
          .scale_column_stride = column_major ? rows.scales.strides[1] : 0};
}

void trim(Framework& framework, ReceivedRows& received, std::int64_t rows) {
  for (TensorRef* tensor : {&received.x, &received.scales, &received.ids, &received.weights,
                            &received.token_rows, &received.source_tokens}) {
    if (*tensor) *tensor = framework.trim(*tensor, rows);
  }
}

int final_padding(const Handle& handle) {
  int padding = 0;
  for (const int count : handle.host_counts) {
    if (count > 0) padding = protocol::round_up(count, handle.alignment) - count;
  }
  return padding;
}

Routing routing_of(const TensorCall& call, const CheckedPayload& payload,
                   const RoutingRequest& request) {
  const std::int64_t tokens = payload.x.shape[0];
  const TensorRef in_rank = take(call.framework, "is_token_in_rank", request.token_in_rank,
                                 {tokens, call.communicator.ranks()}, {DType::kBool});
  const TensorRef per_expert = take(call.framework, "num_tokens_per_expert",
                                    request.tokens_per_expert, {request.experts}, {DType::kInt32});
  return {.tokens = tokens,
          .experts = request.experts,
          .ids = payload.input.ids,
          .order = request.order,
          .alignment = request.alignment,
          .max_rows = request.max_rows,
          .defer_counts = true,
          .token_in_rank = if_given<bool>(in_rank),
          .tokens_per_expert = if_given<std::int32_t>(per_expert),
          .payload = payload.input,
          .overflow = request.overflow};
}

}  // namespace

LayoutResult layout(const TensorCall& call, Object ids, int experts) {
  Framework& framework = call.framework;
  const TensorRef checked = take_ids(framework, ids, {kAnySize, kAnySize});
  Sizes sizes = sizes_of(call.communicator, experts);
  sizes.tokens = kTokensLimit.check(checked.shape[0]);
  const LayoutResult result{
      allocate(framework, outputs::kPerRank, sizes),
      sizes.nodes > 1 ? allocate(framework, outputs::kPerNode, sizes) : TensorRef{},
      allocate(framework, outputs::kPerExpert, sizes),
      allocate(framework, outputs::kInRank, sizes)};
  call.unlocked([&] {
    call.communicator.layout(
        checked.ids(), sizes.tokens, experts,
        {result.tokens_per_rank.as<std::int32_t>(), result.tokens_per_expert.as<std::int32_t>(),
         result.token_in_rank.as<bool>(), result.tokens_per_node.as<std::int32_t>()},
        call.launch);
  });
  return result;
}

ListedExperts list_experts(const TensorCall& call, Object map, Object probs) {
  Framework& framework = call.framework;
  const TensorRef chosen =
      take(framework, "routing_map", map, {kAnySize, kAnySize}, {DType::kBool});
  const auto experts = static_cast<int>(kExpertsLimit.check(chosen.shape[1]));
  const int topk = std::min(experts, kMaxTopK);
  const Sizes sizes{.tokens = kTokensLimit.check(chosen.shape[0]), .topk = topk};
  const TensorRef table = take(framework, "probs", probs, {sizes.tokens, experts}, kWeightDTypes);
  const ListedExperts result{
      allocate(framework, outputs::kListedIds, sizes),
      table ? allocate(framework, outputs::kTokenWeights, sizes) : TensorRef{}};
  call.unlocked([&] {
    call.communicator.list_experts(
        {chosen.as<bool>(), table.as<float>(), sizes.tokens, experts},
        {result.ids.as<std::int64_t>(), result.weights.as<float>(), topk}, call.launch);
  });
  return result;
}

TensorRef spread_weights(const TensorCall& call, Object weights, const TensorHandle& handle) {
  Framework& framework = call.framework;
  const Handle opened = open_handle(framework, handle);
  const TensorRef slots = take_weights(framework, weights, {handle.tokens, handle.topk});
  const TensorRef probs =
      allocate(framework, outputs::kProbs, {.tokens = handle.tokens, .experts = handle.experts});
  call.unlocked([&] {
    call.communicator.spread_weights(opened, slots.as<float>(), probs.as<float>(), call.launch);
  });
  return probs;
}

DispatchResult dispatch(const TensorCall& call, const Payload& payload,
                        const RoutingRequest& request, RowGuess* guess) {
  Communicator& communicator = call.communicator;
  Framework& framework = call.framework;
  const CheckedPayload checked = take_payload(framework, payload, kAnySize, kAnySize);
  Routing routing = routing_of(call, checked, request);

  Sizes sizes = sizes_of(communicator, request.experts);
  const TensorRef total_counts = take(framework, "the statistics", request.total_counts,
                                      {sizes.local_experts}, {DType::kInt32}, Access::kWritten);
  sizes.route_words = route_words(communicator, routing.tokens, request.experts,
                                  static_cast<int>(checked.ids.shape[1]), request.order);
  const TensorRef routes = allocate(framework, outputs::kRoutes, sizes);
  DispatchResult result;
  if (request.overflow == Overflow::kDrop)
    result.overflowed = allocate(framework, outputs::kOverflowed, sizes);
  if (request.overflowed_here)
    result.overflowed_here = allocate(framework, outputs::kOverflowedHere, sizes);
  routing.overflowed = result.overflowed.as<bool>();
  routing.overflowed_here = result.overflowed_here.as<std::int32_t>();
  Handle handle =
      call.unlocked([&] { return communicator.plan(routing, routes.data, call.launch); });

  // From here on the host works while the plan runs.
  if (request.counts) result.counts = allocate(framework, outputs::kCounts, sizes);
  if (request.padded_counts)
    result.padded_counts = allocate(framework, outputs::kPaddedCounts, sizes);
  if (request.source_ends) result.source_ends = allocate(framework, outputs::kSourceEnds, sizes);
  const auto allocate_and_launch = [&](bool tentative) {
    result.received = allocate_rows(framework, checked, handle, /*is_new=*/true);
    handle.token_rows = result.received.token_rows.as<std::int32_t>();
    DispatchOutput output = output_of(result.received, checked);
    output.counts = result.counts.as<std::int32_t>();
    output.padded_counts = result.padded_counts.as<std::int64_t>();
    output.source_ends = result.source_ends.as<std::int32_t>();
    output.total_counts = total_counts.as<std::int32_t>();
    output.tentative = tentative;
    output.clear_spare_rows = payload.clear_spare_rows && request.max_rows;
    call.unlocked([&] { communicator.dispatch(handle, checked.input, output, call.launch); });
  };

  if (request.max_rows) {
    allocate_and_launch(/*tentative=*/false);
  } else {
    const std::int64_t row_bytes = checked.x.shape[1] * checked.x.item_bytes;
    // Trimming would leave column-major scales with another stride than a GEMM expects.
    const bool guesses = guess != nullptr && !payload.column_major_scales;
    const auto guessed = guesses ? guess->rows(routing, row_bytes) : std::nullopt;
    if (guessed) {
      handle.rows = *guessed;
      allocate_and_launch(/*tentative=*/true);
    }
    call.unlocked([&] { communicator.await_counts(handle); });
    if (guessed && handle.rows <= *guessed) {
      trim(framework, result.received, handle.rows);
    } else {
      allocate_and_launch(/*tentative=*/false);
    }
    if (guess != nullptr) guess->learn(routing, handle.rows);
  }

  result.handle = {routes.object,
                   result.received.token_rows.object,
                   handle.tokens,
                   handle.rows,
                   handle.experts,
                   handle.topk,
                   handle.order,
                   handle.alignment,
                   request.max_rows.has_value(),
                   final_padding(handle)};
  result.host_counts = std::move(handle.host_counts);
  return result;
}

ReceivedRows dispatch_again(const TensorCall& call, const Payload& payload,
                            const TensorHandle& handle, const FactorRequest& request) {
  Framework& framework = call.framework;
  Handle opened = open_handle(framework, handle);
  const CheckedPayload checked = take_payload(framework, payload, handle.tokens, handle.topk);
  const TensorRef factors =
      take(framework, "the tensor of factors", request.factors, {kAnySize}, kWeightDTypes);
  if (factors) opened.rows = factors.shape[0];
  const TensorRef combined = take(framework, "the combine's input", request.combined_rows,
                                  {opened.rows, checked.x.shape[1]}, {checked.x.dtype});

  ReceivedRows received = allocate_rows(framework, checked, opened, /*is_new=*/false);
  if (combined)
    received.factor_gradients = allocate(framework, outputs::kRowWeights, {.rows = opened.rows});
  DispatchOutput output = output_of(received, checked);
  output.clear_spare_rows = payload.clear_spare_rows && handle.has_spare_rows;
  if (factors)
    output.factors = {factors.as<float>(), combined.data, received.factor_gradients.as<float>()};
  call.unlocked([&] { call.communicator.dispatch(opened, checked.input, output, call.launch); });
  return received;
}

namespace {

TensorRef take_expert_rows(Framework& framework, Object x, const TensorHandle& handle) {
  const TensorRef rows = take(framework, "x", x, {kAnySize, kAnySize}, kSumDTypes);
  // It may lack padding and spare rows at its end. The kernel checks too, since only it may know
  // how many those are.
  const std::int64_t unused = handle.has_spare_rows ? handle.rows : handle.padding;
  const bool fits = rows.shape[0] <= handle.rows && rows.shape[0] >= handle.rows - unused;
  if (!fits) expect_shape("x", rows, {handle.rows, kAnySize});
  return rows;
}

std::array<TensorRef, 2> take_biases(Framework& framework, const std::array<Object, 2>& biases,
                                     std::int64_t tokens, const TensorRef& x) {
  const auto one = [&](Object bias) {
    return take(framework, "a bias", bias, {tokens, x.shape[1]}, {x.dtype});
  };
  return {one(biases[0]), one(biases[1])};
}

}  // namespace

CombineResult combine(const TensorCall& call, const CombineRequest& request,
                      const TensorHandle& handle) {
  Framework& framework = call.framework;
  const bool expert_major = handle.order == Order::kExpertMajor;
  Handle opened = open_handle(framework, handle);
  const TensorRef x = take_expert_rows(framework, request.x, handle);
  opened.rows = x.shape[0];
  const auto biases = take_biases(framework, request.biases, handle.tokens, x);
  const TensorRef order_by = take_ids(framework, request.order_by, {handle.tokens, handle.topk});
  const TensorRef weights =
      take_weights(framework, request.weights,
                   expert_major ? InputShape{opened.rows} : InputShape{opened.rows, kAnySize});
  const TensorRef factors =
      take(framework, "the tensor of factors", request.factors, {opened.rows}, kWeightDTypes);

  Sizes sizes{.tokens = handle.tokens, .hidden = x.shape[1]};
  if (weights) sizes.topk = kTopKLimit.check(expert_major ? handle.topk : weights.shape[1]);
  const CombineResult result{
      allocate(framework, outputs::kSums, sizes, x),
      weights ? allocate(framework, outputs::kTokenWeights, sizes) : TensorRef{}};
  call.unlocked([&] {
    call.communicator.combine(opened,
                              {.x = x.data,
                               .hidden = x.hidden(),
                               .type = x.type(),
                               .weights = if_given<float>(weights),
                               .topk = static_cast<int>(sizes.topk),
                               .biases = {biases[0].data, biases[1].data},
                               .order_by = ids_if_given(order_by),
                               .backward = request.backward,
                               .factors = if_given<float>(factors),
                               .partial_sums = request.partial_sums},
                              {result.x.data, result.weights.as<float>()}, call.launch);
  });
  return result;
}

std::int64_t route_words(const Communicator& communicator, std::int64_t tokens, int experts,
                         int topk, Order order) {
  const int ranks = communicator.ranks();
  const protocol::throughput::RouteShape shape{
      protocol::round_up(static_cast<int>(kTokensLimit.check(tokens)), kRouteStep),
      topk,
      {experts, ranks},
      order == Order::kExpertMajor,
      1,
      ranks / communicator.ranks_per_node()};
  return static_cast<std::int64_t>(protocol::throughput::Routes::at(nullptr, shape).bytes / 4);
}

std::int64_t worst_case_rows(int ranks, std::int64_t max_tokens, int experts, int topk, Order order,
                             int alignment) {
  const std::int64_t tokens = ranks * max_tokens;
  if (order == Order::kRankMajor) return tokens;
  const std::int64_t local = protocol::ceil_div(experts, ranks);
  return protocol::round_up<std::int64_t>(
      tokens * std::min<std::int64_t>(topk, local) + (alignment - 1) * local, alignment);
}

}  // namespace shuttle::runtime
