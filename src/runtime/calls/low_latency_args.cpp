#include "runtime/calls/low_latency_args.hpp"

#include <algorithm>

#include "protocol/low_latency/logfmt.hpp"
#include "runtime/calls/checks.hpp"
#include "runtime/setup/footprint.hpp"
#include "runtime/setup/network_settings.hpp"

namespace shuttle::runtime {
namespace {

namespace stages = protocol::low_latency;
using Context = protocol::GroupContext;
using protocol::Field;
using protocol::Operation;
using protocol::PackedHeader;

int checked_row(std::int64_t hidden, Type type) {
  expect(type <= Type::kFloat32, "x is ", name_of(type), "; pass bfloat16, float16 or float32");
  kLowLatencyHiddenLimit.check(hidden);
  return static_cast<int>(checked_row_bytes(hidden, type));
}

/// Each put adds to its receiver's signal, and a call's puts must stay below the amount that marks
/// the call as whole.
void expect_countable(const Context& context, const stages::Shape& shape) {
  constexpr int kMaxRows = protocol::SignalOp::kAmounts - 129;
  static_assert(kMaxRows + protocol::kMaxRanksPerNode < protocol::kWholeCall);
  const int most = kMaxRows / stages::StagingOptions::of(context).origins;
  expect(!context.spans_nodes() || shape.max_tokens * shape.topk <= most, "max_tokens is ",
         shape.max_tokens, " and top-k is ", shape.topk,
         "; across these nodes their product must be at most ", most, ", so split the batch");
}

/// The smallest staging buffer that holds both calls.
std::int64_t staging_buffer_bytes_for(const StagingShape& shape,
                                      const stages::StagingOptions& options) {
  // Flagged packets cannot use the room that an RDMA buffer has for the counts, so theirs is added.
  const int experts = options.source_regions          ? shape.experts
                      : options.packet_layout.flagged ? protocol::kMaxExperts
                                                      : 1;
  const stages::Shape largest = shape_of(
      shape.ranks, {.max_tokens = shape.max_tokens, .experts = experts, .topk = shape.topk});
  const int row_bytes = checked_row(shape.hidden, shape.type);
  return std::max(
      stages::DispatchStaging(largest, row_bytes, options).bytes(),
      stages::CombineStaging(largest, static_cast<int>(shape.hidden), row_bytes, options).bytes());
}

/// What dispatch and combine share.
stages::CommonArgs common_args(const Context& context, Operation operation,
                               const LowLatencyHandle& handle, std::int64_t hidden, Type type,
                               std::int64_t* waits) {
  stages::CommonArgs common{};
  const stages::Shape shape = shape_of(context.ranks, handle);
  expect_array("the handle's memory", handle.memory, 1, kRowAlignment);
  expect_array("the array of waits", waits, waits == nullptr ? 0 : 1, 8);
  common.routes = stages::Routes::at(handle.memory, shape);
  common.row_bytes = checked_row(hidden, type);
  common.hidden = static_cast<int>(hidden);
  common.call_record = {shape.tokens,   common.hidden,
                        handle.experts, static_cast<std::uint16_t>(handle.topk),
                        type,           operation};
  common.by_topk = protocol::FastDivisor(handle.topk);
  common.waits = waits;
  common.packet_layout = {context.flagged_packets()};
  expect_countable(context, shape);
  common.fields = PackedHeader::pack(Field::kOperation, static_cast<std::int64_t>(operation)) |
                  PackedHeader::pack(Field::kType, static_cast<std::int64_t>(type)) |
                  PackedHeader::pack(Field::kHidden, hidden) |
                  PackedHeader::pack(Field::kExperts, handle.experts) |
                  PackedHeader::pack(Field::kTopK, handle.topk) |
                  PackedHeader::pack(Field::kMaxTokens, handle.max_tokens);
  return common;
}

/// Every rank has the same staging, so what fits this one's fits the receivers'.
void expect_room(const Context& context, const stages::CommonArgs& common, Type type,
                 std::int64_t staging_buffer_bytes) {
  if (staging_buffer_bytes <= context.staging_buffer_bytes) return;
  const stages::Routes& routes = common.routes;
  const std::int64_t held =
      std::max<std::int64_t>(context.staging_buffer_bytes - room_for_counts(context), 0);
  const std::int64_t wanted = staging_buffer_bytes_for({context.ranks,
                                                        routes.max_tokens,
                                                        common.hidden,
                                                        routes.topk,
                                                        type,
                                                        {},
                                                        context.masks,
                                                        routes.placement.experts},
                                                       stages::StagingOptions::of(context));
  throw BadArgument(concat(routes.max_tokens, " tokens of hidden size ", common.hidden, " and top-",
                           routes.topk, " do not fit ", held * protocol::kStagingBuffers,
                           " bytes of staging; set staging_bytes (num_rdma_bytes) to ",
                           wanted * protocol::kStagingBuffers, " on every rank"));
}

protocol::IdArray<const void> checked_ids(const ExpertIds& ids, const LowLatencyHandle& handle) {
  expect_ids(ids, handle.tokens);
  expect(ids.topk == handle.topk, "top-k is ", ids.topk, " but the handle's is ", handle.topk,
         "; pass the same");
  return id_array(ids);
}

const std::uint32_t* checked_words(const char* name, const void* data, std::int64_t count) {
  expect_array(name, data, count, protocol::kScaleWordBytes);
  return static_cast<const std::uint32_t*>(data);
}

/// Fills in what follows from the format, and from who quantises.
void add_format(stages::DispatchArgs& args, const LowLatencyDispatchInput& input) {
  const protocol::Format& format =
      checked_format(input.quantization, /*dispatches=*/true, input.type, input.hidden);
  const bool quantised = format.id != Quantization::kNone;
  expect(quantised || !(input.scales || input.token_scales),
         "there are scales but no format; name the format of x");
  args.encoding = checked_encoding(input.scales ? protocol::format_of(Quantization::kNone) : format,
                                   input.global_scale);
  args.fields |= PackedHeader::pack(Field::kWireFormat, static_cast<std::int64_t>(format.id)) |
                 PackedHeader::pack(Field::kWeights, input.token_scales ? 1 : 0);

  args.data_bytes = quantised ? static_cast<int>(format.value_bytes(args.hidden)) : args.row_bytes;
  args.scale_words = static_cast<int>(format.scale_words(args.hidden));
  args.extra_words = args.scale_words + (input.token_scales ? 1 : 0);
  const auto spare = args.scale_words * protocol::kScaleWordBytes - format.scale_bytes(args.hidden);
  args.last_word_mask = UINT32_MAX >> (8 * spare);
  args.first_given = input.scales ? 0 : args.scale_words;
  if (input.scales) {
    args.row_bytes = args.data_bytes;
    args.scales = checked_words("the array of scales", *input.scales, args.routes.tokens);
  }
  if (input.token_scales) {
    args.token_scales =
        checked_words("the array of token scales", *input.token_scales, args.routes.tokens);
  }
}

void add_scale_outputs(stages::DispatchArgs& args, const LowLatencyDispatchInput& input,
                       const LowLatencyDispatchOutput& output, int local_experts) {
  const protocol::Format& format = protocol::format_of(input.quantization);
  const ScaleLayout layout = output.scale_layout.value_or(format.layout);
  expect(layout <= ScaleLayout::kTiled, "the scale layout is unknown; pass a named one");
  expect(!output.scale_layout || args.scale_words > 0,
         "there is a scale layout but no format; pass both or neither");
  expect(layout != ScaleLayout::kTiled || format.stored_scale_bytes == 1, format.words,
         " has float scales, and only those of one byte are tiled; pass another layout");
  if (args.scale_words == 0) return;
  expect_array("the output for scales", output.scales, local_experts, protocol::kScaleWordBytes);
  args.scale_index = {layout, args.routes.capacity(), args.scale_words};
  args.scales_out = static_cast<std::uint32_t*>(output.scales);
  if (!input.token_scales) return;
  expect_array("the output for token scales", output.token_scales, local_experts, sizeof(float));
  args.token_scales_out = reinterpret_cast<std::uint32_t*>(output.token_scales);
}

/// Fills in how a combine's rows are split and encoded.
void add_format(stages::CombineArgs& args, const LowLatencyCombineInput& input) {
  expect(!input.logfmt || input.quantization == Quantization::kNone ||
             input.quantization == Quantization::kLogFmt,
         "there are two formats; pass logfmt or a quantisation");
  const protocol::Format& format =
      checked_format(input.logfmt ? Quantization::kLogFmt : input.quantization,
                     /*dispatches=*/false, input.type, input.hidden);
  args.encoding = {format.id};
  args.fields |= PackedHeader::pack(Field::kWireFormat, static_cast<std::int64_t>(format.id));
  std::int64_t sent = args.row_bytes;
  if (format.id == Quantization::kLogFmt) {
    const int stretch = stages::logfmt::Wire(args.hidden, args.packet_layout).stretch();
    args.split = {args.row_bytes, stretch * protocol::kVectorBytes};
    sent += stages::CombineStaging::bounds_bytes(args.hidden);
  } else if (format.id == Quantization::kNone) {
    args.split = stages::RowSplit::to_copy(args.row_bytes, args.packet_layout);
  } else {
    args.split = stages::RowSplit::to_copy(args.row_bytes, {});  // Encoding steps over any flags.
    sent = format.value_bytes(args.hidden) + format.scale_bytes(args.hidden);
  }
  args.sent_extent = args.packet_layout.extent(static_cast<int>(sent), protocol::kVectorBytes);
}

stages::GateArgs gate_args(const Gate& gate, int capacity, int local_experts) {
  kBlockRowsLimit.check(gate.block_rows == 0 ? 1 : gate.block_rows);
  kGateSmsLimit.check(gate.sms);
  expect_array("the array of counters", gate.counters, local_experts, sizeof(std::uint32_t));
  const int block_rows = gate.block_rows == 0 ? capacity : std::min(gate.block_rows, capacity);
  return {gate.counters, gate.target, gate.block_rows == 0,
          block_rows,    capacity,    protocol::ceil_div(capacity, block_rows),
          gate.sms};
}

}  // namespace

std::size_t staging_bytes_for(const StagingShape& shape) {
  kRanksLimit.check(shape.ranks);
  constexpr int kUsualNodeSize = 8;
  const NetworkSettings network = resolve(shape.network);
  const int node_size = network.ranks_per_node == 0 ? kUsualNodeSize : network.ranks_per_node;
  const bool one_node = network.ranks_per_node >= shape.ranks;
  const bool eager = network.eager && !one_node;
  const int origins =
      network.rails && !one_node ? std::max(std::min(node_size, shape.ranks / 2), 1) : 1;
  return protocol::kStagingBuffers *
         staging_buffer_bytes_for(shape, {eager, {eager}, origins, shape.masks});
}

stages::Shape shape_of(int ranks, const LowLatencyHandle& handle) {
  kMaxTokensLimit.check(handle.max_tokens);
  expect(handle.tokens <= handle.max_tokens, handle.tokens, " tokens exceed the agreed ",
         handle.max_tokens,
         "; split the batch, or raise max_tokens (num_max_dispatch_tokens_per_rank) on every rank");
  expect_range("the number of tokens", handle.tokens, 0, handle.max_tokens);
  kExpertsLimit.check(handle.experts);
  kTopKLimit.check(handle.topk);
  return {static_cast<int>(handle.tokens), handle.max_tokens, handle.topk, {handle.experts, ranks}};
}

stages::DispatchArgs low_latency_task(const Context& context, const LowLatencyHandle& handle,
                                      const LowLatencyDispatchInput& input,
                                      const LowLatencyDispatchOutput& output) {
  stages::DispatchArgs args{};
  static_cast<stages::CommonArgs&>(args) = common_args(
      context, Operation::kLowLatencyDispatch, handle, input.hidden, input.type, output.waits);
  const int local = args.routes.placement.count(context.rank);
  add_format(args, input);
  add_scale_outputs(args, input, output, local);
  for (int i = 0; i < stages::kMaxSteps; ++i)
    args.token_splits[i] = {args.row_bytes, (i + 1) * stages::kStepBytes};
  if (args.packet_layout.flagged && args.encoding.format == Quantization::kNone)
    args.token_splits.back() = stages::RowSplit::to_copy(args.row_bytes, args.packet_layout);
  args.row_split = stages::RowSplit::to_copy(args.data_bytes, args.packet_layout);
  args.staging = {args.routes, args.wire_bytes(), stages::StagingOptions::of(context)};
  expect_room(context, args, input.type, args.staging.bytes());
  expect(!context.spans_nodes() ||
             args.staging.send_buffer_bytes() <= context.network().layout.send_buffer_bytes(),
         "max_tokens is ", handle.max_tokens, " and top-k is ", handle.topk,
         ", which is more than one rank can list for ", context.ranks, " ranks; split the batch");

  args.ids = checked_ids(input.ids, handle);
  expect_array("x", input.x, handle.tokens, kRowAlignment);
  expect_array("the output", output.x, local, kRowAlignment);
  expect_array("the output for counts", output.counts, local, 4);
  args.x = static_cast<const std::byte*>(input.x);
  args.x_out = static_cast<std::byte*>(output.x);
  args.counts = output.counts;
  args.source_tokens = output.source_tokens;
  args.runs = output.runs;
  args.total_counts = output.total_counts;
  return args;
}

stages::CombineArgs low_latency_task(const Context& context, const LowLatencyHandle& handle,
                                     const LowLatencyCombineInput& input,
                                     const LowLatencyCombineOutput& output) {
  stages::CombineArgs args{};
  static_cast<stages::CommonArgs&>(args) = common_args(
      context, Operation::kLowLatencyCombine, handle, input.hidden, input.type, output.waits);
  args.type = input.type;
  add_format(args, input);
  args.staging = {args.routes, args.hidden, args.row_bytes, stages::StagingOptions::of(context)};
  expect_room(context, args, input.type, args.staging.bytes());
  if (context.spans_nodes()) {
    args.send_buffer_slots = static_cast<int>(std::min<std::int64_t>(
        context.network().layout.send_buffer_bytes() / args.staging.slot_bytes(),
        args.routes.max_rows));
  }

  expect_range("the row stride", input.row_stride, 0, INT32_MAX);
  args.row_stride = input.row_stride == 0 ? args.row_bytes : input.row_stride * size_of(input.type);
  expect(args.row_stride % kRowAlignment == 0, "the rows of x are ", args.row_stride,
         " bytes apart; make that a multiple of 16");
  if (input.ids.data != nullptr) args.ids = checked_ids(input.ids, handle);
  expect_array("x", input.x, args.routes.placement.count(context.rank), kRowAlignment);
  expect_array("the array of weights", input.weights, handle.tokens, 4);
  expect_array("the output", output.x, handle.tokens, kRowAlignment);
  args.x = static_cast<const std::byte*>(input.x);
  args.x_out = static_cast<std::byte*>(output.x);
  args.weights = input.weights;
  args.incomplete = output.incomplete;
  args.to_send = input.gate ? args.routes.unsent : args.routes.returns;
  if (input.gate) {
    args.gate =
        gate_args(*input.gate, args.routes.capacity(), args.routes.placement.count(context.rank));
  }
  return args;
}

}  // namespace shuttle::runtime
