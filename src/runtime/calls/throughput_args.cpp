#include "runtime/calls/throughput_args.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "protocol/base/vector_access.hpp"
#include "protocol/throughput/combine/terms/collector.hpp"
#include "protocol/throughput/dispatch/send_ring.hpp"
#include "runtime/calls/checks.hpp"

namespace shuttle::runtime {
namespace {

using Context = protocol::GroupContext;
using protocol::Field;
using protocol::kNotInHeap;
using protocol::throughput::PlanHeader;
using protocol::throughput::RowSplit;

static_assert(kRowsLimit.max < protocol::throughput::kTooManyRows);
constexpr std::int64_t kMaxPieces = std::int64_t{1} << 30U;  // Their numbers are 32-bit.
constexpr std::int64_t kMaxMaskEntries = std::int64_t{kMaxTokens} * protocol::kMaxRanksPerNode;

/// What dispatch and combine share, but for the ring. `widest` is the longest row of any array.
protocol::throughput::CommonArgs common_args(const Context& context, const Handle& handle,
                                             std::int64_t hidden, Type type, std::int64_t widest) {
  protocol::throughput::CommonArgs common{};
  common.routes = routes_of(context, handle);
  common.token_rows = {handle.token_rows, handle.topk};
  const std::int64_t row_bytes = checked_row_bytes(hidden, type);
  const std::int64_t pieces = RowSplit::pieces_for(std::max(row_bytes, widest));
  expect(handle.tokens * pieces <= kMaxPieces, handle.tokens, " rows of ", row_bytes,
         " bytes are more than one call can carry; split the batch");
  common.split = RowSplit::into(row_bytes, static_cast<int>(pieces));
  common.header[Field::kOrder] = static_cast<std::int64_t>(handle.order);
  common.header.rows_held = handle.rows;
  return common;
}

// Each batch costs several trips to memory and a fence at system scope, so it is several rows.
constexpr int kPulledPieces = 8;
constexpr int kPushedPieces = 6;
constexpr int kNoPieces = 0;  // Only each slot's SlotMeta is written.

/// A batch is as many rows as fill `pieces` of the largest size.
void shape_ring(const Context& context, protocol::throughput::CommonArgs& common, int slot_bytes,
                int pieces) {
  common.ring =
      protocol::throughput::RingShape::fit(context.window_bytes, context.ranks, slot_bytes);
  const int rows = pieces == kNoPieces ? protocol::throughput::kMaxBatch
                                       : pieces * protocol::kPieceBytes / common.split.piece_bytes;
  const int slots = common.routes.expert_major ? common.routes.topk : 1;
  const int listed = protocol::throughput::kMaxSummedRows / slots;
  // A GPU sums up to 32 rows fastest. This allows a token twice its even share of them.
  const int summed = slots == 1 ? listed : 16 / protocol::ceil_div(slots, context.ranks);
  common.batch = common.split.pieces > 1 ? 1 : common.ring.batch(std::min({rows, listed, summed}));
}

bool overlap(const void* first, const void* second, std::int64_t bytes) {
  return std::abs(std::bit_cast<std::intptr_t>(first) - std::bit_cast<std::intptr_t>(second)) <
         bytes;
}

protocol::throughput::ScaleSource scale_source(const Scales& scales, std::int64_t tokens) {
  const std::int64_t size = size_of(scales.type);
  expect(size <= 4, "the scales are ", name_of(scales.type), "; pass a type of 1, 2 or 4 bytes");
  expect_range("the number of scales per token", scales.columns, 0, kMaxRowBytes / size);
  expect_array("the array of scales", scales.data, tokens * scales.columns, static_cast<int>(size));
  const auto* data = static_cast<const std::byte*>(scales.data);
  const std::int64_t row_stride = scales.row_stride * size;
  if (scales.column_stride != 1) {
    return {data, row_stride, scales.column_stride * size, static_cast<int>(size)};
  }
  const int unit = protocol::widest_unit(reinterpret_cast<std::uintptr_t>(data) | row_stride |
                                         (scales.columns * size));
  return {data, row_stride, unit, unit};
}

protocol::Encoding encoding_of(const DispatchInput& input) {
  expect(input.quantization == Quantization::kNone || !input.scales,
         "x is to be quantised but has scales already; pass one or the other");
  return checked_encoding(
      checked_format(input.quantization, /*dispatches=*/true, input.type, input.hidden),
      input.global_scale);
}

/// Notes the terms of a payload on which ranks must agree.
void describe_payload(protocol::CallHeader& header, const DispatchInput& input) {
  header[Field::kWireFormat] = static_cast<std::int64_t>(input.quantization);
  header[Field::kType] = static_cast<std::int64_t>(input.type);
  header[Field::kHidden] = input.hidden;
  header[Field::kScaleType] = input.scales ? static_cast<std::int64_t>(input.scales->type) : -1;
  header[Field::kScaleColumns] = input.scales ? input.scales->columns : 0;
  header[Field::kWeights] = input.weights ? 1 : 0;
  header[Field::kBackward] = input.backward ? 1 : 0;
}

protocol::CallRecord call_record_of(protocol::Operation operation,
                                    const protocol::CallHeader& header,
                                    const protocol::throughput::Routes& routes) {
  return {routes.tokens,
          static_cast<std::int32_t>(header[Field::kHidden]),
          routes.placement.experts,
          static_cast<std::uint16_t>(routes.topk),
          static_cast<Type>(header[Field::kType]),
          operation};
}

void expect_plans_ids(const ExpertIds& ids, const Handle& handle) {
  expect_ids(ids, handle.tokens);
  expect(handle.experts > 0, "the handle has no number of experts; pass it as plan returned it");
}

/// Rows that are encoded as they leave travel just as if they had come encoded, with scales. Only
/// their pieces differ: each must have whole groups, and whole words of scales.
void split_encoded(protocol::throughput::DispatchArgs& args, const protocol::Format& format,
                   std::int64_t hidden) {
  const auto channels = std::min<std::int64_t>(hidden, protocol::kPieceBytes);
  const auto scale_bytes = [&](std::int64_t of) {
    return format.scale_words(of) * protocol::kScaleWordBytes;
  };
  args.input_ratio = 8 * size_of(Type::kBFloat16) / format.element_bits;
  args.split.piece_bytes = static_cast<int>(format.value_bytes(channels));
  args.scale_split = {scale_bytes(hidden), args.split.pieces,
                      static_cast<int>(scale_bytes(channels))};
}

/// `size` is that of one scale.
void add_scales_output(protocol::throughput::DispatchArgs& args, const Heap& heap,
                       std::int64_t rows, int size, const DispatchOutput& output) {
  const std::int64_t bytes = rows * args.scale_split.row_bytes;
  expect_array("the output for scales", output.scales, bytes, kRowAlignment);
  auto* data = static_cast<std::byte*>(output.scales);
  if (output.scale_column_stride == 0 || bytes == 0) {
    args.scales_out = protocol::throughput::ScaleArray<std::byte>::packed(data, args.scale_split);
    args.header.scales_offset = heap.offset_of(data, bytes);
    return;
  }
  expect_range("the scales' column stride", output.scale_column_stride, rows, INT32_MAX);
  args.scales_out = {data, size, output.scale_column_stride * size, size};
  // Peers would write them in place word by word, which a link does badly.
  args.header.scales_offset = kNotInHeap;
}

/// Fills in what travels in the records, and where it is unpacked to.
void add_records(protocol::throughput::DispatchArgs& args, const Handle& handle,
                 const DispatchInput& input, const DispatchOutput& output) {
  if (args.routes.expert_major) {
    args.record.topk = handle.topk;
  } else if (input.ids) {
    expect_plans_ids(*input.ids, handle);
    expect_array("the output for ids", output.ids, handle.rows, size_of(input.ids->type));
    args.record.topk = input.ids->topk;
    args.ids = id_array(*input.ids);
    args.ids_out = {output.ids, args.ids.wide};
  }
  if (input.weights) {
    expect(args.record.topk > 0, "there are weights but no expert ids; pass both or neither");
    expect_array("the array of weights", *input.weights, handle.tokens, 4);
    expect_array("the output for weights", output.weights, handle.rows, 4);
    args.weights = reinterpret_cast<const std::uint32_t*>(*input.weights);
    args.weights_out = reinterpret_cast<std::uint32_t*>(output.weights);
  }
  args.sources_out = output.source_tokens;
  const bool counts =
      output.counts != nullptr || output.padded_counts != nullptr || output.total_counts != nullptr;
  expect(!counts || handle.experts > 0,
         "the handle has no number of experts; pass it as plan returned it");
  args.counts_out = output.counts;
  args.padded_counts_out = output.padded_counts;
  args.source_ends_out = output.source_ends;
  args.total_counts = output.total_counts;
  args.tentative = output.tentative;
  args.clears_spare_rows = output.clear_spare_rows;
  args.header[Field::kTopK] = args.record.topk;
}

/// Lays out a combine whose terms return one by one. The origin adds all terms of a piece at once,
/// so the pieces are small enough for those to fit in one ring, and in one chunk.
void shape_terms(const Context& context, const Handle& handle, PartialSums partial_sums,
                 protocol::throughput::CombineArgs& args) {
  using protocol::ceil_div, protocol::round_up;
  expect_range("the handle's top-k", handle.topk, 1, kMaxTopK);
  const bool by_expert = args.routes.expert_major && partial_sums == PartialSums::kNone;
  const int per_rank =
      by_expert ? std::min(handle.topk, ceil_div(handle.experts, context.ranks)) : 1;
  const int per_node = std::min(handle.topk, per_rank * context.local_ranks());
  args.terms = {per_rank, per_node, by_expert};

  constexpr std::int64_t kLine = 128;
  std::int64_t room = context.window_bytes / context.ranks / per_rank;
  if (context.spans_nodes())
    room = std::min<std::int64_t>(room, context.network().layout.chunk_bytes() / per_node);
  room =
      std::min<std::int64_t>(room / kLine * kLine - args.term_meta_bytes(), protocol::kPieceBytes);
  const std::int64_t grain = room < kLine ? kRowAlignment : kLine;
  const std::int64_t row_bytes = args.split.row_bytes;
  const std::int64_t pieces = ceil_div(row_bytes, room / grain * grain);
  expect(handle.tokens * pieces * per_rank <= kMaxPieces, handle.tokens, " tokens of ", row_bytes,
         " bytes are more than one call can carry without partial sums; split the batch");
  const std::int64_t piece_bytes =
      pieces == 1 ? row_bytes : round_up(ceil_div(row_bytes, pieces), grain);
  args.split = {row_bytes, static_cast<int>(pieces), static_cast<int>(piece_bytes)};

  shape_ring(context, args, args.split.piece_bytes + args.term_meta_bytes(), kPushedPieces);
  // A batch's terms must fit the ring.
  args.batch = std::clamp(args.ring.slots / 4 / per_rank, 1, args.batch);
  args.rdma_ring = protocol::throughput::RdmaRingShape::fit(
      context, per_node * args.ring.slot_bytes, protocol::throughput::TermList::words(per_node));
}

void add_factors(protocol::throughput::DispatchArgs& args, const Handle& handle, Type type,
                 const RowFactors& given) {
  expect(type <= Type::kFloat32, "x is ", name_of(type),
         ", which cannot be multiplied by factors; pass bfloat16, float16 or float32");
  expect_array("the array of factors", given.factors, handle.rows, 4);
  if (given.combined_rows != nullptr || given.gradients != nullptr) {
    expect_array("the combine's input", given.combined_rows, handle.rows, kRowAlignment);
    expect_array("the output for the factors' gradients", given.gradients, handle.rows, 4);
  }
  args.type = type;
  args.factors = given.factors;
  args.combined_rows = static_cast<const std::byte*>(given.combined_rows);
  args.factor_gradients = given.gradients;
}

/// Only some of a batch's pieces are for the rank that pulls it, the fewer the more ranks a node
/// has, and each may have several rows.
void shape_rings(const Context& context, protocol::throughput::DispatchArgs& args) {
  namespace stages = protocol::throughput;
  const int content =
      args.meta_in_slot() + stages::TokenMeta::bytes(args.record.topk, context.local_ranks());
  args.ring = stages::fit_send_rings(context.window_bytes, context.ranks, context.nodes(), content);
  args.records_offset = std::int64_t{args.ring.slots} * args.ring.slot_bytes * context.nodes();
  args.rdma_ring = stages::RdmaRingShape::fit(context, content, /*list_words=*/0);

  // More slots than this are mostly a routing map's, and empty.
  constexpr int kUsualTopK = 8;
  const int rows_per_piece =
      std::max(std::min(args.fan_out(), kUsualTopK) / context.local_ranks(), 1);
  const int fitting = std::max(protocol::kPieceBytes / args.split.piece_bytes, 2);
  const int wanted = kPulledPieces * fitting / rows_per_piece;
  args.batch = args.split.pieces > 1 ? 1 : args.ring.batch(wanted);
  args.max_batch = stages::kMaxBatchRows / args.fan_out();
}

}  // namespace

protocol::throughput::Routes routes_of(const Context& context, const Handle& handle) {
  const bool expert_major = handle.order == Order::kExpertMajor;
  expect_array("the handle's memory", handle.memory, 1, kRowAlignment);
  expect_range("the handle's number of tokens", handle.tokens, 0, kMaxTokens);
  kRowsLimit.check(handle.rows);
  expect_range("the handle's number of experts", handle.experts, expert_major ? 1 : 0,
               protocol::kMaxExperts);
  if (expert_major) {
    expect_range("the handle's top-k", handle.topk, 1, kMaxTopK);
    expect_range("the handle's alignment", handle.alignment, 1, kMaxAlignment);
    expect_array("the handle's token_rows", handle.token_rows, handle.rows, 4);
  }
  return protocol::throughput::Routes::at(handle.memory, {static_cast<int>(handle.tokens),
                                                          handle.topk,
                                                          {handle.experts, context.ranks},
                                                          expert_major,
                                                          handle.alignment,
                                                          context.nodes()});
}

protocol::throughput::RouteShape route_shape(const Context& context, const Routing& routing) {
  const bool expert_major = routing.order == Order::kExpertMajor;
  kTokensLimit.check(routing.tokens);
  kExpertsLimit.check(routing.experts);
  kAlignmentLimit.check(routing.alignment);
  if (routing.ids) expect_ids(*routing.ids, routing.tokens);
  if (routing.max_rows) kMaxRowsLimit.check(*routing.max_rows);
  if (routing.overflow != Overflow::kError) {
    expect(routing.overflow == Overflow::kDrop, "overflow is not one of Overflow");
    expect(routing.max_rows.has_value(),
           "rows are to be dropped, but without max_rows all fit; pass max_rows, or leave overflow"
           " out");
    expect(!routing.tokens_per_expert,
           "tokens_per_expert cannot tell of dropped rows; pass ids, which are then counted");
  }
  if (expert_major) {
    expect(routing.ids && !routing.token_in_rank && !routing.tokens_per_expert,
           "expert-major order routes by expert ids alone; pass them, and no layout");
  } else {
    expect(routing.alignment == 1, "the alignment is ", routing.alignment,
           " but the order is rank-major, and rank-major rows have no alignment; ask for"
           " expert-major order (expert_major=True)");
    expect(routing.ids || routing.token_in_rank, "there is no routing; pass expert ids");
  }
  return {static_cast<int>(routing.tokens),
          routing.ids ? routing.ids->topk : 0,
          {routing.experts, context.ranks},
          expert_major,
          routing.alignment,
          context.nodes()};
}

protocol::throughput::PlanArgs plan_task(const Context& context, const Routing& routing,
                                         void* memory) {
  const protocol::throughput::RouteShape shape = route_shape(context, routing);
  expect_array("the handle's memory", memory, 1, kRowAlignment);
  protocol::throughput::PlanArgs args{};
  args.routes = protocol::throughput::Routes::at(memory, shape);
  args.ids = {id_array(routing.ids.value_or(ExpertIds{})), shape.tokens, shape.topk,
              shape.placement};
  if (routing.token_in_rank) {
    expect_array("token_in_rank", *routing.token_in_rank, routing.tokens, 1);
    expect(routing.tokens * context.ranks <= kMaxMaskEntries, "token_in_rank has ", routing.tokens,
           " x ", context.ranks, " entries, which is more than one call can take; split the batch");
    args.token_in_rank = *routing.token_in_rank;
  }
  if (routing.tokens_per_expert) {
    expect_array("tokens_per_expert", *routing.tokens_per_expert, routing.experts, 4);
    args.tokens_per_expert = *routing.tokens_per_expert;
  }
  if (routing.payload) {
    std::ignore = checked_row_bytes(routing.payload->hidden, routing.payload->type);
    std::ignore = encoding_of(*routing.payload);
    describe_payload(args.header, *routing.payload);
  }
  args.overflowed = routing.overflowed;
  args.overflowed_here = routing.overflowed_here;
  args.header.*PlanHeader::kTokens = routing.tokens;
  args.header.*PlanHeader::kRowsKept =
      routing.overflow == Overflow::kDrop
          ? routing.max_rows.value_or(0) / shape.alignment * shape.alignment
          : -1;
  args.header[Field::kExperts] = routing.experts;
  args.header[Field::kTopK] = shape.topk;
  args.header[Field::kOrder] = static_cast<std::int64_t>(routing.order);
  args.header[Field::kAlignment] = routing.alignment;
  args.call_record = call_record_of(protocol::Operation::kPlan, args.header, args.routes);
  return args;
}

protocol::throughput::DispatchArgs dispatch_task(const Context& context, const Heap& heap,
                                                 const Handle& handle, const DispatchInput& input,
                                                 const DispatchOutput& output) {
  protocol::throughput::DispatchArgs args{};
  const Scales scales = input.scales.value_or(Scales{});
  args.scales = scale_source(scales, handle.tokens);
  const std::int64_t scale_bytes = scales.columns * size_of(scales.type);
  args.encoding = encoding_of(input);
  const protocol::Format& format = protocol::format_of(input.quantization);
  const bool encodes = format.id != Quantization::kNone;
  static_cast<protocol::throughput::CommonArgs&>(args) =
      encodes ? common_args(context, handle, format.value_bytes(input.hidden), Type::kByte,
                            input.hidden)
              : common_args(context, handle, input.hidden, input.type, scale_bytes);
  args.input_ratio = 1;
  args.scale_split = RowSplit::into(scale_bytes, args.split.pieces);
  if (encodes) split_encoded(args, format, input.hidden);
  describe_payload(args.header, input);
  args.call_record = call_record_of(protocol::Operation::kDispatch, args.header, args.routes);

  expect_array("x", input.x, handle.tokens, kRowAlignment);
  expect_array("the output", output.x, handle.rows, kRowAlignment);
  args.x = static_cast<const std::byte*>(input.x);
  args.x_out = static_cast<std::byte*>(output.x);
  add_scales_output(args, heap, handle.rows, size_of(scales.type), output);
  add_records(args, handle, input, output);

  args.header.x_offset = heap.offset_of(output.x, handle.rows * args.split.row_bytes);
  // Only the receiver can write a token to several rows, or weigh it.
  if (args.routes.expert_major || output.factors) args.header.x_offset = kNotInHeap;
  if (output.factors)
    add_factors(args, handle, encodes ? Type::kFloat8E4M3 : input.type, *output.factors);
  shape_rings(context, args);
  return args;
}

protocol::throughput::CombineArgs combine_task(const Context& context, const Heap& heap,
                                               const Handle& handle, const CombineInput& input,
                                               const CombineOutput& output) {
  expect(input.type <= Type::kFloat32, "x is ", name_of(input.type),
         ", which cannot be summed; pass bfloat16, float16 or float32");
  expect(input.partial_sums <= PartialSums::kNone, "partial_sums is not one of PartialSums");
  protocol::throughput::CombineArgs args{};
  static_cast<protocol::throughput::CommonArgs&>(args) =
      common_args(context, handle, input.hidden, input.type, 0);
  expect_array("x", input.x, handle.rows, kRowAlignment);
  expect_array("the output", output.x, handle.tokens, kRowAlignment);
  args.type = input.type;
  args.x = static_cast<const std::byte*>(input.x);
  args.x_out = static_cast<std::byte*>(output.x);
  for (const void* bias : input.biases) {
    if (bias == nullptr) continue;
    expect_array("a bias", bias, handle.tokens, kRowAlignment);
    expect(
        !context.spans_nodes() || !overlap(bias, output.x, handle.tokens * args.split.row_bytes),
        "a bias overlaps the output, which across nodes holds partial sums; pass separate arrays");
    args.bias[args.biases++] = static_cast<const std::byte*>(bias);
  }
  if (input.weights) {
    kTopKLimit.check(input.topk);
    expect(!args.routes.expert_major || input.topk == handle.topk, "top-k is ", input.topk,
           " but was ", handle.topk, " in the dispatch; pass the same");
    expect_array("the array of weights", *input.weights, handle.rows, 4);
    expect_array("the output for weights", output.weights, handle.tokens, 4);
    args.topk = input.topk;
    args.weights = *input.weights;
    args.weights_out = output.weights;
  }
  if (input.factors) {
    expect_array("the array of factors", *input.factors, handle.rows, 4);
    args.factors = *input.factors;
    args.rank_weighs = input.partial_sums != PartialSums::kNone;
  }
  if (input.order_by) {
    expect_plans_ids(*input.order_by, handle);
    args.order_by = id_array(*input.order_by);
    args.order_slots = input.order_by->topk;
  }
  describe_payload(args.header, {.hidden = input.hidden,
                                 .type = input.type,
                                 .weights = input.weights,
                                 .backward = input.backward});
  args.header[Field::kTopK] = args.topk;
  args.header[Field::kPartialSums] = static_cast<std::int64_t>(input.partial_sums);
  args.call_record = call_record_of(protocol::Operation::kCombine, args.header, args.routes);
  args.header.x_offset =
      args.rank_weighs ? kNotInHeap : heap.offset_of(input.x, handle.rows * args.split.row_bytes);
  if (input.partial_sums == PartialSums::kNone ||
      (input.partial_sums == PartialSums::kInRanks && context.spans_nodes())) {
    shape_terms(context, handle, input.partial_sums, args);
    return args;
  }
  const bool in_place = !args.routes.expert_major && args.header.x_offset != kNotInHeap;
  shape_ring(context, args, args.slot_content_bytes(), in_place ? kNoPieces : kPushedPieces);
  args.rdma_ring = protocol::throughput::RdmaRingShape::fit(context, args.rdma_content_bytes(),
                                                            context.local_ranks());
  return args;
}

}  // namespace shuttle::runtime
