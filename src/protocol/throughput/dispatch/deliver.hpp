// Dispatch's second stage: once every sender is done, complete the results and end the call.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/base/vector_access.hpp"
#include "protocol/throughput/dispatch/arguments.hpp"
#include "protocol/throughput/plan/plan.hpp"

namespace shuttle::protocol::throughput {

/// Marks rows `first` to `last` as holding no token: -1 ids and sources, and `weight` bytes.
template <ThreadSet C>
SHUTTLE_HD void mark_unused(const C& threads, const DispatchArgs& args, std::int64_t first,
                            std::int64_t last, std::uint8_t weight) {
  const std::int64_t topk = args.record.topk;
  fill(threads, args.ids_out.data, topk * (args.ids_out.wide ? 8 : 4), first, last, kPoison);
  fill(threads, args.weights_out, args.routes.expert_major ? 4 : topk * 4, first, last, weight);
  fill(threads, args.sources_out, 4, first, last, kPoison);
}

/// Sets the scales of rows `first` to `last` to bytes of `value`.
template <ThreadSet C>
SHUTTLE_HD void fill_scales(const C& threads, const DispatchArgs& args, std::int64_t first,
                            std::int64_t last, std::uint8_t value) {
  const ScaleArray<std::byte>& scales = args.scales_out;
  // Row-major scales are as one column of whole rows.
  for (std::int64_t at = 0; at < args.scale_split.row_bytes; at += scales.row_stride)
    fill(threads, scales.at(0, at), scales.row_stride, first, last, value);
}

/// Clears rows `first` to `last` in the outputs that experts compute with. If they lie past a
/// trimmed result, they would be saved with its storage, and so the others are cleared too.
template <ThreadSet C>
SHUTTLE_HD void clear_rows(const C& threads, const DispatchArgs& args, std::int64_t first,
                           std::int64_t last, bool past_result) {
  struct Output {
    void* data;
    std::int64_t row_bytes;
  };
  const bool expert_major = args.routes.expert_major;
  const std::int64_t topk = args.record.topk;
  const Output slots = expert_major ? Output{args.token_rows.rows, topk * 4}
                                    : Output{args.ids_out.data, topk * (args.ids_out.wide ? 8 : 4)};
  const std::array<Output, 5> outputs{{{args.x_out, args.split.row_bytes},
                                       {args.factor_gradients, 4},
                                       {args.weights_out, expert_major ? 4 : topk * 4},
                                       {args.sources_out, 4},
                                       slots}};
  fill_scales(threads, args, first, last, kZeros);
  SHUTTLE_NO_UNROLL
  for (int i = 0; i < (past_result ? 5 : 2); ++i)
    fill(threads, outputs[i].data, outputs[i].row_bytes, first, last, kZeros);
}

/// A grouped GEMM reads the padding between experts, and a weight's gradient would sum it.
template <Block B>
SHUTTLE_HD void clear_padding(const B& block, int rank, const DispatchArgs& args) {
  const Routes& routes = args.routes;
  for (int local = block.index(); local < routes.placement.count(rank); local += block.count()) {
    // The output's own size bounds them, whatever has become of the handle's memory.
    const auto row = [&](std::int64_t count) {
      return min(max<std::int64_t>(routes.starts[local] + count, 0), args.header.rows_held);
    };
    const std::int64_t first = row(routes.counts[local]);
    const std::int64_t last = row(round_up<std::int64_t>(routes.counts[local], routes.alignment));
    clear_rows(block, args, first, last, /*past_result=*/false);
    mark_unused(block, args, first, last, kZeros);
  }
}

/// Consecutive threads write consecutive units, whichever way those run in the result.
template <Variant V>
SHUTTLE_HD void unpack_scales(const Grid& grid, const Context<V>& context,
                              const DispatchArgs& args) {
  const std::byte* staged = args.staged_scales(context, context.local_rank());
  const ScaleArray<std::byte>& out = args.scales_out;
  const auto row_bytes = static_cast<int>(args.scale_split.row_bytes);
  const int rows = args.routes.summary->rows_in;
  const bool row_major = out.row_stride == row_bytes;
  with_unit(row_major ? widest_unit(rows * row_bytes) : out.unit, [&]<typename U>(U /*unit*/) {
    pipeline(
        grid, rows * row_bytes / U::kSize,
        [&](int i) {
          return U::load(staged +
                         (row_major ? i * U::kSize : i % rows * row_bytes + i / rows * U::kSize));
        },
        [&](int i, const U& value) {
          value.store(row_major ? out.data + i * U::kSize : out.at(i % rows, i / rows * U::kSize));
        });
  });
}

/// Moves what the senders left in the window to the results.
template <Variant V>
SHUTTLE_HD void unpack_window(const Grid& grid, const Call<V>& call, const DispatchArgs& args) {
  const Context<V>& context = call.context();
  const Summary& summary = *args.routes.summary;
  const std::byte* window = context.window(context.local_rank());
  const int bad = for_each_topk_slot(
      grid, context, args, summary.tokens_in,
      [&](int token, int k) -> ReceivedSlot {
        const auto* words =
            reinterpret_cast<const std::uint32_t*>(window + args.record_offset(token));
        return {static_cast<std::int32_t>(words[k]), words[args.record.weight_word(k)],
                static_cast<std::int32_t>(words[args.record.token_word()])};
      },
      [&](int token, int k, const ReceivedSlot& slot) { args.unpack(token, k, slot); });
  if (bad >= 0) call.reject(args.routes.source_of(bad, context.rank));
  if (DispatchArgs::stages_scales(args.header)) unpack_scales(grid, context, args);
}

/// The caller gets copies of the counts, since later calls trust the handle's own.
template <ThreadSet C>
SHUTTLE_HD void copy_counts(const C& threads, int rank, const DispatchArgs& args, bool healthy) {
  const Placement& placement = args.routes.placement;
  const auto copy = [&](const std::int32_t* from, auto* to, int count, int multiple) {
    for (const int i : strided(backwards(threads), to == nullptr ? 0 : count))
      to[i] = healthy ? round_up(from[i], multiple) : 0;
  };
  const int alignment = args.routes.expert_major ? args.routes.alignment : 1;
  copy(args.routes.counts, args.counts_out, placement.count(rank), 1);
  copy(args.routes.counts, args.padded_counts_out, placement.count(rank), alignment);
  copy(args.routes.source_ends, args.source_ends_out, placement.ranks * placement.ranks, 1);
}

template <Block B, Variant V>
SHUTTLE_HD void run_deliver(const B& block, const Context<V>& context, const DispatchArgs& args) {
  if (args.guessed_too_low()) return;
  const Call call(context, Operation::kDispatch);
  const Grid grid(block);
  const std::int64_t rows_held = args.header.rows_held;

  // The first stage has ended, so this rank has finished writing and reading its peers' memory.
  if (block.index() == 0) post_done(block, call);
  if (!call.failed()) {  // No peer writes these rows, so they need not wait for the peers.
    const std::int64_t rows_in = args.routes.summary->rows_in;
    if (args.tentative || args.clears_spare_rows)
      clear_rows(grid, args, rows_in, rows_held, /*past_result=*/args.tentative);
    if (!args.tentative) mark_unused(grid, args, rows_in, rows_held, kZeros);
    if (args.routes.alignment > 1) clear_padding(block, context.rank, args);
  }
  if (await_done(block, call)) {
    if (args.receives_in_place(context)) unpack_window(grid, call, args);
    copy_counts(grid, context.rank, args, /*healthy=*/true);
  }

  // One block decides the outcome, so that a call cannot time out in some blocks only.
  if (!ends_last(block, context.state())) return;
  if (block.all(!call.failed())) {
    retire(block, call, args);
    const int local = args.total_counts == nullptr ? 0 : args.routes.placement.count(context.rank);
    for (const int i : strided(block, local)) args.total_counts[i] += args.routes.counts[i];
    if (is_leader(block)) args.routes.summary->dispatched = 1;
    return;
  }
  fill(block, args.x_out, args.split.row_bytes, 0, rows_held, kPoison);
  fill_scales(block, args, 0, rows_held, kPoison);
  fill(block, args.factor_gradients, 4, 0, rows_held, kPoison);
  mark_unused(block, args, 0, rows_held, kPoison);
  copy_counts(block, context.rank, args, /*healthy=*/false);
  // A handle that has worked before stays good for the next communicator.
  const Summary& summary = *args.routes.summary;
  const bool spared = summary.dispatched != 0 || !summary.belongs_to(context);
  if (!block.all(spared)) invalidate_routes(block, context.rank, args.routes);
  if (is_leader(block)) hold_stream(context);
}

}  // namespace shuttle::protocol::throughput
