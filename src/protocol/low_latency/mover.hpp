// How low-latency rows move: through registers, since at these sizes the start-up of a TMA copy
// would take longer than the copy.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "protocol/base/vector_access.hpp"
#include "protocol/format/format.hpp"
#include "protocol/low_latency/staging.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol::low_latency {

inline constexpr int kMaxWarps = 16;  // Of a block.

/// A piece of a row is a whole number of steps, except for the row's last piece.
inline constexpr int kStepBytes = 1024;
inline constexpr int kMaxSteps = 4;
inline constexpr int kMaxPieceBytes = kMaxSteps * kStepBytes;
/// A piece that is only copied can be longer. At decode sizes no warp then gets a second one.
inline constexpr int kCopyPieceBytes = 8 * kStepBytes;

/// How a row is split into pieces. The last piece may be shorter.
struct RowSplit {
  int row_bytes = 0;
  int piece_bytes = kMaxPieceBytes;
  int count = ceil_div(row_bytes, piece_bytes);
  FastDivisor by_count{count};

  /// The fewest pieces that a mover can copy, of nearly equal length; or with flagged packets, one
  /// piece for each packet.
  static RowSplit to_copy(int row_bytes, PacketLayout packet_layout) {
    if (packet_layout.flagged) return {row_bytes, kPacketPayload};
    const int even = ceil_div(row_bytes, ceil_div(row_bytes, kCopyPieceBytes));
    return {row_bytes, round_up(even, kStepBytes)};
  }
};

/// With few tokens, a sum is split into parts of at least this, so that more SMs read at once.
inline constexpr int kMinPartVectors = 128;

/// One term of a token's sum.
template <Variant V>
struct alignas(V::kMaySpanNodes ? 16 : 8) Summand {
  /// On rails a token's rows lie in several RDMA buffers, any distance apart.
  using Offset = std::conditional_t<V::kMaySpanNodes, std::int64_t, std::int32_t>;
  static constexpr Offset kAbsent = -1;

  Offset offset;  // From the token's first slot.
  float weight;   // Zero if it is absent.

  [[nodiscard]] SHUTTLE_HD bool present() const { return offset != kAbsent; }
};

/// The rows that make up a part of one token's sum.
template <Variant V>
struct Summands {
  const Summand<V>* list;  // Filled up to kMaxTopK with absent ones.
  int count;
  const std::byte* slots;
  int first_vector;
  int last_vector;
  PacketLayout packet_layout;

  [[nodiscard]] SHUTTLE_HD bool present(int i) const { return list[i].present(); }
  [[nodiscard]] SHUTTLE_HD const std::byte* row(int i) const { return slots + list[i].offset; }
};

struct Piece {
  int offset;  // In its row.
  int bytes;
  bool ends_row;
};

/// Assigns the pieces of consecutive rows round-robin to `warps` warps, of which this is number
/// `warp`. A row that may cross the network is one put, so one warp must have it `whole`.
class PieceIterator {
 public:
  SHUTTLE_HD PieceIterator(const RowSplit& split, int warp, int warps, bool whole = false)
      : split_(split), warps_(warps), whole_(whole) {
    skip(whole ? warp * split.count : warp);
  }

  [[nodiscard]] SHUTTLE_HD int row() const { return row_; }
  [[nodiscard]] SHUTTLE_HD int offset() const { return piece_ * split_.piece_bytes; }
  [[nodiscard]] SHUTTLE_HD int bytes() const {
    return min(split_.piece_bytes, split_.row_bytes - offset());
  }
  [[nodiscard]] SHUTTLE_HD bool ends_row() const { return piece_ + 1 == split_.count; }
  SHUTTLE_HD Piece operator*() const { return {offset(), bytes(), ends_row()}; }
  SHUTTLE_HD void advance() {
    if (!whole_) return skip(warps_);
    if (ends_row()) row_ += warps_;
    piece_ = ends_row() ? 0 : piece_ + 1;
  }

 private:
  SHUTTLE_HD void skip(int pieces) {
    const int rows = (piece_ + pieces) / split_.by_count;
    row_ += rows;
    piece_ += pieces - rows * split_.count;
  }

  const RowSplit& split_;
  int warps_;
  bool whole_;
  int row_ = 0;
  int piece_ = 0;
};

/// What a back end does to rows. Addresses and sizes are multiples of 16.
template <typename T>
concept Mover = requires(T mover, std::byte* address, std::byte* (*list)(int), int count, int bytes,
                         Summands<AnyGroup> summands) {
  // A warp starts to read one piece, and says whether it is to be encoded.
  mover.fetch(address, bytes, true);
  // It writes the piece at an offset from each of `count` addresses,
  mover.scatter(count, list, bytes);
  // or encodes it with a global scale, and writes its values at one offset and its scales at
  // another.
  mover.scatter_encoded(CodecOf<Quantization::kPlain>{}, 1.0F, count, list, PacketLayout{}, bytes,
                        bytes);
  // A block multiplies and then adds, in FP32, from zero and in order, and rounds once.
  mover.weighted_sum(Type::kBFloat16, summands, address);
};

/// Encodes the piece that a mover has fetched into `count` slots, in which the row's scales follow
/// its `row_value_bytes`. Returns the bytes that each slot got.
template <Codec C, Mover M, typename SlotAt>
SHUTTLE_HD int scatter_encoded(M& mover, Piece piece, int row_value_bytes,
                               PacketLayout packet_layout, int count, SlotAt slot_at,
                               float global_scale) {
  const int first = piece.offset / 2;
  const int channels = piece.bytes / 2;
  mover.scatter_encoded(C{}, global_scale, count, slot_at, packet_layout, value_bytes<C>(first),
                        row_value_bytes + scale_bytes<C>(first));
  return value_bytes<C>(channels) + scale_bytes<C>(channels);
}

using Vector = Unit<kVectorBytes>;

SHUTTLE_HD Vector load_vector(const std::byte* row, int vector) {
  return Vector::load(row + std::int64_t{vector} * kVectorBytes);
}

SHUTTLE_HD void store_vector(std::byte* row, int vector, const Vector& value) {
  value.store(row + std::int64_t{vector} * kVectorBytes);
}

}  // namespace shuttle::protocol::low_latency
