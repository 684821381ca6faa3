#include "runtime/calls/low_latency.hpp"

#include "protocol/format/fp8.hpp"
#include "runtime/calls/checks.hpp"
#include "runtime/calls/inputs.hpp"
#include "runtime/calls/outputs.hpp"

namespace shuttle::runtime {
namespace {

/// A receive runs on the stream of its send, and nothing would tell another stream of its end.
void expect_in_order(const Launch& launch) {
  expect(!launch.send_only || (launch.after == nullptr && launch.wait),
         "a call with a hook runs in the order of the current stream; pass no event with it, and"
         " do not make it asynchronous");
}

TensorRef take_waits(const TensorCall& call, Object waits) {
  return take(call.framework, "the wait statistics", waits, {call.communicator.ranks()},
              {DType::kInt64}, Access::kWritten);
}

Sizes packed_sizes(const Communicator& communicator, const LowLatencyHandle& handle) {
  Sizes sizes = sizes_of(communicator, handle.experts);
  sizes.tokens = handle.tokens;
  sizes.rows = sizes.ranks * handle.max_tokens;
  return sizes;
}

/// Combine's input, whose rows need only be aligned and evenly spaced.
TensorRef take_packed_rows(Framework& framework, Object object, const Sizes& sizes) {
  const TensorRef x = take(framework, "x", object, {sizes.local_experts, sizes.rows, kAnySize},
                           kSumDTypes, Access::kStrided);
  const std::int64_t step = x.strides[1];
  const bool even = x.strides[2] == 1 && step > 0 && x.strides[0] == sizes.rows * step &&
                    step * x.item_bytes % kRowAlignment == 0;
  return (x.contiguous() || even) && x.aligned() ? x : framework.contiguous_copy(x);
}

}  // namespace

LowLatencyDispatchResult low_latency_dispatch(const TensorCall& call,
                                              const LowLatencyDispatchRequest& request) {
  Framework& framework = call.framework;
  expect_in_order(call.launch);
  const TensorRef x = take(framework, "x", request.x, {kAnySize, kAnySize}, kSumDTypes);
  const TensorRef ids = take_ids(framework, request.ids, {x.shape[0], kAnySize});
  LowLatencyHandle handle{nullptr, x.shape[0], request.max_tokens, request.experts, ids.ids().topk};
  Sizes sizes = packed_sizes(call.communicator, handle);
  sizes.hidden = kLowLatencyHiddenLimit.check(x.shape[1]);
  sizes.route_words =
      static_cast<std::int64_t>(call.communicator.low_latency_handle_bytes(handle) / 4);
  const TensorRef total_counts = take(framework, "the receive statistics", request.total_counts,
                                      {sizes.local_experts}, {DType::kInt32}, Access::kWritten);
  const TensorRef waits = take_waits(call, request.waits);

  LowLatencyDispatchResult result;
  if (request.quantization == Quantization::kNone) {
    result.x = allocate(framework, outputs::kPackedX, sizes, x);
  } else {
    const QuantisedLike quantised(request.quantization, sizes.hidden);
    sizes.scale_columns = quantised.scales.shape[1];
    result.x = allocate(framework, outputs::kPackedX, sizes, quantised.x);
    result.scales = allocate(framework, outputs::kPackedScales, sizes, quantised.scales);
  }
  result.counts = allocate(framework, outputs::kCounts, sizes);
  result.source_tokens = allocate(framework, outputs::kPackedSources, sizes);
  result.runs = allocate(framework, outputs::kRuns, sizes);
  const TensorRef routes = allocate(framework, outputs::kRoutes, sizes);
  handle.memory = routes.data;

  const Ticket ticket = call.unlocked([&] {
    return call.communicator.low_latency_dispatch(
        handle, {x.data, x.hidden(), x.type(), ids.ids(), request.quantization},
        {result.x.data, result.scales.data, result.counts.as<std::int32_t>(),
         result.source_tokens.as<std::int32_t>(), result.runs.as<std::int64_t>(),
         total_counts.as<std::int32_t>(), waits.as<std::int64_t>()},
        call.launch);
  });
  result.handle = {routes.object, handle.tokens, handle.max_tokens, handle.experts, handle.topk};
  result.pending = {ticket,
                    {routes, result.x, result.scales, result.counts, result.source_tokens,
                     result.runs, total_counts, waits}};
  return result;
}

LowLatencyCombineResult low_latency_combine(const TensorCall& call,
                                            const LowLatencyCombineRequest& request,
                                            const LowLatencyTensorHandle& handle) {
  Framework& framework = call.framework;
  expect_in_order(call.launch);
  // A receive that comes later must see what the caller writes meanwhile, so it gets no copy.
  const Access at_receive = call.launch.send_only ? Access::kInPlace : Access::kRows;
  const TensorRef routes =
      take(framework, "the handle", handle.routes, {kAnySize}, {DType::kInt32}, at_receive);
  const LowLatencyHandle opened{routes.data, handle.tokens, handle.max_tokens, handle.experts,
                                handle.topk};
  Sizes sizes = packed_sizes(call.communicator, opened);
  const TensorRef x = take_packed_rows(framework, request.x, sizes);
  sizes.hidden = x.shape[2];
  const InputShape slots{handle.tokens, handle.topk};
  const TensorRef weights = take_weights(framework, request.weights, slots, at_receive);
  const TensorRef ids = take_ids(framework, request.ids, slots, at_receive);
  const TensorRef waits = take_waits(call, request.waits);

  LowLatencyCombineResult result;
  result.x = request.out == nullptr
                 ? allocate(framework, outputs::kSums, sizes, x)
                 : take(framework, "out", request.out, {handle.tokens, sizes.hidden}, {x.dtype},
                        Access::kWritten);
  if (request.marks_incomplete)
    result.incomplete = allocate(framework, outputs::kIncomplete, sizes);

  const Ticket ticket = call.unlocked([&] {
    return call.communicator.low_latency_combine(
        opened,
        {x.data, x.hidden(), x.type(), x.contiguous() ? 0 : x.strides[1], weights.as<float>(),
         ids_if_given(ids).value_or(ExpertIds{}), request.logfmt},
        {result.x.data, waits.as<std::int64_t>(), result.incomplete.as<bool>()}, call.launch);
  });
  result.pending = {ticket, {routes, weights, ids, result.x, waits, result.incomplete}};
  return result;
}

TensorRef read_masks(const TensorCall& call, Object out) {
  const Sizes sizes{.ranks = call.communicator.ranks()};
  const TensorRef masks = out == nullptr ? allocate(call.framework, outputs::kMasks, sizes)
                                         : take(call.framework, "the output", out, {sizes.ranks},
                                                {DType::kInt32}, Access::kWritten);
  call.unlocked([&] { call.communicator.read_masks(masks.as<std::int32_t>(), call.launch); });
  return masks;
}

}  // namespace shuttle::runtime
