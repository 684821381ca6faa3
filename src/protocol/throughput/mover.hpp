// How throughput rows move: in pieces of bytes, which a back end's mover copies or sums.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/base/limits.hpp"
#include "protocol/base/platform.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol::throughput {

/// One of the rows that a piece is weighed into.
struct WeightedRow {
  std::byte* to = nullptr;  // Null if there is no such row.
  float factor = 0;
  const std::byte* other = nullptr;  // To take the piece's dot product with, or null.
};

/// A warp's means to move bytes. All its threads call it together, with the same arguments.
/// Addresses and sizes are multiples of 16, and `from(i)` and `to(i)` give the i-th address.
template <typename T>
concept Mover = requires(T mover, std::byte* address, std::byte* (*list)(int), float (*factor)(int),
                         int count, int bytes, std::byte* (*table)(int, int),
                         WeightedRow (*rows)(int), void (*dot)(int, float)) {
  // Starts to read one piece, which the next `scatter` writes to `count` addresses. It has been
  // read when that returns, as have the pieces of a `sum`.
  mover.fetch(address, bytes);
  mover.scatter(count, list);
  // Copies `count` pieces.
  mover.copy(count, bytes, list, list);
  // Writes each of `count` pieces to those of its `count` addresses that are not null. They
  // have been read when it returns, as has the piece of a `weigh`.
  mover.fan_out(count, bytes, list, count, table);
  // Writes one piece to up to 32 rows, each time multiplied by the row's factor. For a row with
  // an `other`, one thread then gets their dot product, in FP32 and in a fixed order.
  mover.weigh(Type::kBFloat16, address, bytes, count, rows, dot);
  // Adds `count` pieces in FP32, from zero and in order, and rounds once.
  mover.sum(Type::kBFloat16, count, bytes, list, address);
  // The same, but first multiplies the i-th piece by `factor(i)`, as `add_product` does.
  mover.weighted_sum(Type::kBFloat16, count, bytes, list, factor, address);
  // Extends the signals that the warp has acquired to the mover's later accesses.
  mover.acquire();
  // Completes the mover's accesses, so that a signal from any thread of the warp covers them.
  mover.flush();
};

/// How a row of any size is split into pieces. Every rank derives the same split from the header.
struct RowSplit {
  std::int64_t row_bytes;
  int pieces;
  int piece_bytes;  // Of all but the last piece, which may be shorter or empty.

  /// The fewest pieces that hold `row_bytes`.
  SHUTTLE_HD static constexpr std::int64_t pieces_for(std::int64_t row_bytes) {
    return ceil_div<std::int64_t>(row_bytes, kPieceBytes);
  }

  SHUTTLE_HD static constexpr RowSplit into(std::int64_t row_bytes, int pieces) {
    const auto even = ceil_div<std::int64_t>(row_bytes, pieces);
    const std::int64_t grain = pieces == 1 ? kRowAlignment : 128;  // Whole cache lines.
    return {row_bytes, pieces, static_cast<int>(round_up(even, grain))};
  }

  [[nodiscard]] SHUTTLE_HD std::int64_t offset(std::int64_t row, int piece) const {
    return row * row_bytes + static_cast<std::int64_t>(piece) * piece_bytes;
  }

  [[nodiscard]] SHUTTLE_HD int bytes(int piece) const {
    const auto left = max<std::int64_t>(row_bytes - offset(0, piece), 0);
    return static_cast<int>(min<std::int64_t>(left, piece_bytes));
  }
};

}  // namespace shuttle::protocol::throughput
