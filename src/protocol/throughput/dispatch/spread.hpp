// Dispatch's third stage, for expert-major output. It is local: a token that crossed to this rank
// once is copied to the rows of its further experts, and the gaps between experts are cleared.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/throughput/dispatch/deliver.hpp"

namespace shuttle::protocol::throughput {

/// A block's list. Most tokens need no copy, so a warp that looked at them one by one would mostly
/// wait for the table.
struct SpreadScratch {
  struct Copy {
    std::int32_t from;
    std::int32_t to;
  };
  static constexpr int kCopies = 3072;

  std::array<Copy, kCopies> copies;
  std::int32_t count;
};

namespace detail {

/// A token's copies are adjacent in the list, so that all but the first read it from the cache.
template <Block B>
SHUTTLE_HD void list_copies(const B& block, const DispatchArgs& args, int first, int tokens,
                            SpreadScratch& list) {
  const TokenRows& table = args.token_rows;
  block.sync();  // Nobody still reads the last list.
  if (is_leader(block)) list.count = 0;
  block.sync();
  for (const int i : strided(block, tokens)) {
    std::uint32_t slots = 0;
    for (const int slot : range(table.topk)) {
      if (table.introduces(first + i, slot, args.header.rows_held)) slots |= 1U << slot;
    }
    if (popcount(slots) < 2) continue;
    const std::int32_t* rows = table.of(first + i);
    const std::int32_t from = rows[lowest_bit(slots)];
    int at = tally(list.count, popcount(slots) - 1);
    while ((slots &= slots - 1) != 0) list.copies[at++] = {from, rows[lowest_bit(slots)]};
  }
  block.sync();
}

template <Block B>
SHUTTLE_HD void copy_scales(const B& block, const DispatchArgs& args, const SpreadScratch& list) {
  const RowSplit& split = args.scale_split;
  with_unit(widest_unit(split.row_bytes), [&]<typename U>(U /*unit*/) {
    const std::int64_t units = split.row_bytes / U::kSize;
    const auto at = [&](int row, std::int64_t i) {
      return args.scales_out + split.offset(row, 0) + i % units * U::kSize;
    };
    pipeline(
        block, list.count * units,
        [&](std::int64_t i) { return U::load(at(list.copies[i / units].from, i)); },
        [&](std::int64_t i, const U& value) { value.store(at(list.copies[i / units].to, i)); });
  });
}

/// Each warp takes an equal part of the list.
template <Block B, Mover M>
SHUTTLE_HD void copy_rows(const B& block, M& mover, const DispatchArgs& args,
                          const SpreadScratch& list) {
  const int first = list.count * warp_in_block(block) / warps_in_block(block);
  const int last = list.count * (warp_in_block(block) + 1) / warps_in_block(block);
  for (int piece = 0; piece < args.split.pieces; ++piece) {
    const auto x = [&](int row) { return args.x_out + args.split.offset(row, piece); };
    mover.copy(
        last - first, args.split.bytes(piece),
        [&](int i) { return x(list.copies[first + i].from); },
        [&](int i) { return x(list.copies[first + i].to); });
  }
}

/// A grouped GEMM reads the padding, and a weight gradient would sum it.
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
    fill(block, args.x_out, args.split.row_bytes, first, last, kZeros);
    fill(block, args.scales_out, args.scale_split.row_bytes, first, last, kZeros);
    mark_unused(block, args, first, last, kZeros);
  }
}

}  // namespace detail

template <Block B, Mover M, Variant V>
SHUTTLE_HD void run_spread(const B& block, M& mover, const Context<V>& context,
                           const DispatchArgs& args, SpreadScratch& list) {
  if (args.guessed_too_low()) return;
  if (context.state().failed.read() != 0) return;  // Nothing changes it during this stage.
  if (args.routes.alignment > 1) detail::clear_padding(block, context.rank, args);
  mover.acquire();
  const int tokens = args.routes.summary->tokens_in;
  const int most = SpreadScratch::kCopies / max(args.token_rows.topk - 1, 1);
  // As few lists as will do, and the same number for every block.
  const int lists = ceil_div(ceil_div(tokens, block.count()), most) * block.count();
  const auto start = [&](int i) { return static_cast<int>(std::int64_t{tokens} * i / lists); };
  for (int i = block.index(); i < lists; i += block.count()) {
    detail::list_copies(block, args, start(i), start(i + 1) - start(i), list);
    detail::copy_scales(block, args, list);
    detail::copy_rows(block, mover, args, list);
  }
  mover.flush();
}

}  // namespace shuttle::protocol::throughput
