// How throughput rows move: in pieces of bytes, which a back end's mover copies or sums.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/base/fast_divisor.hpp"
#include "protocol/base/limits.hpp"
#include "protocol/format/format.hpp"

namespace shuttle::protocol::throughput {

/// One of the rows that a piece is weighed into.
struct WeightedRow {
  std::byte* to = nullptr;  // Null if there is no such row.
  float factor = 0;
  const std::byte* other = nullptr;  // To take the piece's dot product with, or null.
};

/// One piece in a list of sums. Each sum starts from zero, and goes by the list's order, in FP32.
struct Summand {
  const std::byte* from;  // Null stands for the list's subtotal, which has no factor.
  float factor = 1;       // Applied as `add_product` does.
  /// Null unless the piece is the last of its sum, which is then rounded once and written here.
  std::byte* to = nullptr;
};

/// A warp's means to move bytes. All its threads call it together, with the same arguments.
/// Addresses and sizes are multiples of 16, and `from(i)` and `to(i)` give the i-th address. Any
/// one thread may call those, and each thread for another `i`.
template <typename T>
concept Mover = requires(T mover, std::byte* address, std::byte* (*list)(int), int count, int bytes,
                         std::byte* (*table)(int, int), WeightedRow (*rows)(int),
                         void (*dot)(int, float), Summand (*summands)(int)) {
  // Copies `count` pieces. They have been read when it returns, as have those of all that follow.
  mover.copy(count, bytes, list, list);
  // Writes each of `count` pieces to those of its `count` addresses that are not null.
  mover.fan_out(count, bytes, list, count, table);
  // The same for one piece of `count` bfloat16 channels, which it encodes with a global scale. The
  // whole warp then sees their scales at the last address.
  mover.fan_out_encoded(CodecOf<Quantization::kPlain>{}, 1.0F, address, count, count, list,
                        address);
  // Writes one piece to up to 32 rows, each time multiplied by the row's factor. For a row with
  // an `other`, one thread then gets their dot product, in FP32 and in a fixed order.
  mover.weigh(Type::kBFloat16, address, bytes, count, rows, dot);
  // Works through `count` summands; the last, if any, ends a sum. The given number of them at the
  // start make the *subtotal*, which is rounded but not written. All terms of an element are read
  // before it is written.
  mover.sum(Type::kBFloat16, count, bytes, summands, count);
  // Extends the signals that the warp has acquired to the mover's later accesses.
  mover.acquire();
  // Completes the mover's accesses, so that a signal from any thread of the warp covers them.
  mover.flush();
};

/// How a row of any size is split into pieces. Every rank derives the same split from the header.
struct RowSplit {
  std::int64_t row_bytes;
  FastDivisor pieces;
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
