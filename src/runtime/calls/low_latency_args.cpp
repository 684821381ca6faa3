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
  args.quantization = input.quantization;
  args.fields |=
      PackedHeader::pack(Field::kWireFormat, static_cast<std::int64_t>(input.quantization));
  args.data_bytes = args.row_bytes;
  if (input.quantization != Quantization::kNone) {
    expect_quantisable(input.quantization, input.type, input.hidden);
    expect_array("the output for scales", output.scales, local, 4);
    args.data_bytes = args.hidden;
    args.groups = args.hidden / protocol::kGroupChannels;
  }
  for (int i = 0; i < stages::kMaxSteps; ++i)
    args.token_splits[i] = {args.row_bytes, (i + 1) * stages::kStepBytes};
  if (args.packet_layout.flagged && args.groups == 0)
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
  args.scales_out = static_cast<std::uint32_t*>(output.scales);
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
  expect(!input.logfmt || input.type == Type::kBFloat16, "x is ", name_of(input.type),
         "; pass bfloat16 for LogFMT");
  args.type = input.type;
  args.verbatim = !input.logfmt;
  args.fields |= PackedHeader::pack(Field::kWireFormat, input.logfmt ? protocol::kLogFmt : 0);
  const int stretch =
      stages::logfmt::Wire(args.hidden, args.packet_layout).stretch() * protocol::kVectorBytes;
  args.split = input.logfmt ? stages::RowSplit{args.row_bytes, stretch}
                            : stages::RowSplit::to_copy(args.row_bytes, args.packet_layout);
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
  return args;
}

}  // namespace shuttle::runtime
