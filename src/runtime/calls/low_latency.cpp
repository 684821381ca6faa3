#include "runtime/calls/low_latency.hpp"

#include "protocol/format/scale_layout.hpp"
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
TensorRef take_packed_rows(Framework& framework, Object object, const Sizes& sizes, bool gated) {
  // A copy would read the rows before they are written.
  if (gated) framework.read("x", object, /*in_place=*/true);
  const TensorRef x = take(framework, "x", object, {sizes.local_experts, sizes.rows, kAnySize},
                           kSumDTypes, Access::kStrided);
  const std::int64_t step = x.strides[1];
  const bool even = x.strides[2] == 1 && step > 0 && x.strides[0] == sizes.rows * step &&
                    step * x.item_bytes % kRowAlignment == 0;
  if ((x.contiguous() || even) && x.aligned()) return x;
  expect(!gated,
         "with a gate x is read in place, but its rows are not evenly spaced on 16 bytes;"
         " make it contiguous");
  return framework.contiguous_copy(x);
}

std::optional<Gate> take_gate(Framework& framework, const std::optional<GateRequest>& request,
                              const Sizes& sizes) {
  if (!request) return std::nullopt;
  Gate gate = request->gate;
  const TensorRef counters = take(framework, "the tensor of counters", request->counters,
                                  {kAnySize}, {DType::kInt32, DType::kUInt32}, Access::kInPlace);
  const std::int64_t blocks =
      gate.block_rows == 0 ? 1 : protocol::ceil_div<std::int64_t>(sizes.rows, gate.block_rows);
  expect(counters.shape[0] >= sizes.local_experts * blocks, "there are ", counters.shape[0],
         " counters; pass ", blocks, " for each of the ", sizes.local_experts, " local experts");
  gate.counters = counters.as<std::uint32_t>();
  return gate;
}

/// A dispatch's rows and scales, which the caller may have quantised.
struct Rows {
  TensorRef x;
  LowLatencyDispatchInput input;
};

Rows take_rows(Framework& framework, const LowLatencyDispatchRequest& request) {
  const protocol::Format& format = protocol::format_of(request.quantization);
  const bool quantised = request.scales != nullptr && format.group > 0;
  const TensorRef x = take(framework, "x", request.x, {kAnySize, kAnySize},
                           format.group > 0 || request.scales != nullptr ? kAnyDType : kSumDTypes);
  expect(quantised || request.scales == nullptr,
         "there are scales but no format that has them;"
         " name the format of x");
  LowLatencyDispatchInput input{.x = x.data,
                                .hidden = x.shape[1],
                                .type = x.type(),
                                .quantization = format.id,
                                .global_scale = take_global_scale(framework, request.global_scale)};
  if (format.group > 0 && !quantised && x.dtype != DType::kBFloat16) {
    throw BadArgument(concat("x has dtype ", framework.dtype_name(x.dtype, x.object),
                             "; pass bfloat16 for ", format.words,
                             ", or with quantised rows their scales"));
  }
  if (quantised) {
    if (x.item_bytes != 1) {
      throw BadArgument(concat("x has scales, and dtype ", framework.dtype_name(x.dtype, x.object),
                               "; pass its bytes in ", format.words, ", or leave the scales out"));
    }
    input.hidden = x.shape[1] * 8 / format.element_bits;
    input.type = Type::kBFloat16;
    checked_format(format.id, /*dispatches=*/true, input.type, input.hidden);
    const TensorRef scales =
        take(framework, "the tensor of scales", request.scales, {x.shape[0], kAnySize});
    const std::int64_t bytes = format.scale_words(input.hidden) * protocol::kScaleWordBytes;
    expect(scales.shape[1] * scales.item_bytes == bytes, "a row of the scales has ",
           scales.shape[1] * scales.item_bytes, " bytes; for ", input.hidden, " channels in ",
           format.words, ", pass ", bytes);
    input.scales = scales.data;
  }
  input.token_scales = if_given<float>(take(framework, "the tensor of token scales",
                                            request.token_scales, {x.shape[0]}, kWeightDTypes));
  return {x, input};
}

void allocate_rows(Framework& framework, const Rows& rows, std::optional<ScaleLayout> asked,
                   Sizes sizes, LowLatencyDispatchResult& result) {
  const protocol::Format& format = protocol::format_of(rows.input.quantization);
  if (format.group == 0) {
    result.x = allocate(framework, outputs::kPackedX, sizes, rows.x);
    return;
  }
  const QuantisedLike like(format, sizes.hidden);
  sizes.hidden = like.x.shape[1];
  result.x = allocate(framework, outputs::kPackedX, sizes, like.x);
  if (rows.input.token_scales)
    result.token_scales = allocate(framework, outputs::kPackedTokenScales, sizes);

  const ScaleLayout layout = asked.value_or(format.layout);
  sizes.rows = protocol::ScaleIndex::rows_held(layout, static_cast<int>(sizes.rows));
  sizes.scale_columns = like.scales.shape[1];
  result.scales = allocate(framework,
                           layout == ScaleLayout::kColumnMajor ? outputs::kPackedColumnMajorScales
                                                               : outputs::kPackedScales,
                           sizes, like.scales);
}

}  // namespace

LowLatencyDispatchResult low_latency_dispatch(const TensorCall& call,
                                              const LowLatencyDispatchRequest& request) {
  Framework& framework = call.framework;
  expect_in_order(call.launch);
  Rows rows = take_rows(framework, request);
  const std::int64_t tokens = rows.x.shape[0];
  rows.input.ids = take_ids(framework, request.ids, {tokens, kAnySize}).ids();
  LowLatencyHandle handle{nullptr, tokens, request.max_tokens, request.experts,
                          rows.input.ids.topk};
  Sizes sizes = packed_sizes(call.communicator, handle);
  sizes.hidden = kLowLatencyHiddenLimit.check(rows.input.hidden);
  sizes.route_words =
      static_cast<std::int64_t>(call.communicator.low_latency_handle_bytes(handle) / 4);
  const TensorRef total_counts = take(framework, "the receive statistics", request.total_counts,
                                      {sizes.local_experts}, {DType::kInt32}, Access::kWritten);
  const TensorRef waits = take_waits(call, request.waits);

  LowLatencyDispatchResult result;
  allocate_rows(framework, rows, request.scale_layout, sizes, result);
  result.counts = allocate(framework, outputs::kCounts, sizes);
  result.source_tokens = allocate(framework, outputs::kPackedSources, sizes);
  result.runs = allocate(framework, outputs::kRuns, sizes);
  const TensorRef routes = allocate(framework, outputs::kRoutes, sizes);
  handle.memory = routes.data;

  const Ticket ticket = call.unlocked([&] {
    return call.communicator.low_latency_dispatch(
        handle, rows.input,
        {result.x.data, result.scales.data, result.counts.as<std::int32_t>(),
         result.source_tokens.as<std::int32_t>(), result.runs.as<std::int64_t>(),
         total_counts.as<std::int32_t>(), waits.as<std::int64_t>(), request.scale_layout,
         result.token_scales.as<float>()},
        call.launch);
  });
  result.handle = {routes.object, handle.tokens, handle.max_tokens, handle.experts, handle.topk};
  result.pending = {ticket,
                    {routes, result.x, result.scales, result.token_scales, result.counts,
                     result.source_tokens, result.runs, total_counts, waits}};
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
  const TensorRef x = take_packed_rows(framework, request.x, sizes, request.gate.has_value());
  const std::optional<Gate> gate = take_gate(framework, request.gate, sizes);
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
         ids_if_given(ids).value_or(ExpertIds{}), /*logfmt=*/false, request.quantization, gate},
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
