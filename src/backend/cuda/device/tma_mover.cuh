// The mover of sm_90 and later. Each warp has a buffer in shared memory. Its threads work out their
// addresses in parallel, and each issues its own TMA copies.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cuda/device/column_sum.cuh"
#include "backend/cuda/device/encode.cuh"
#include "backend/cuda/device/threads.cuh"
#include "backend/cuda/device/tma.cuh"
#include "backend/cuda/device/vector_mover.cuh"
#include "backend/cuda/device/weigh.cuh"
#include "protocol/throughput/mover.hpp"

namespace shuttle::cuda_backend {

/// Wide slices need registers that a kernel across nodes does not have to spare.
template <bool kHasWideSlices>
class TmaMover {
  // For sums the buffer is a queue of slices, each with its own barrier. To ask for a slice and to
  // wait for it costs as much as to add it, so long pieces take wide slices.
  static constexpr int kNarrowVectors = 4;  // For each thread.
  static constexpr int kWideVectors = 7;
  static constexpr int kMostSlices = protocol::kPieceBytes / (kNarrowVectors * kWarpBytes);

 public:
  struct alignas(128) Storage {
    std::array<std::byte, protocol::kPieceBytes> buffer;
    std::array<tma::Barrier, kMostSlices> barriers;
  };

  __device__ explicit TmaMover(Storage& storage) : storage_(storage) {
    if (protocol::is_leader(Warp{})) {
      for (tma::Barrier& barrier : storage.barriers) tma::init(barrier);
    }
    Warp::sync();
  }

  template <typename From, typename To>
  __device__ void copy(int count, int bytes, From from, To to) {
    fan_out(count, bytes, from, 1, [&](int i, int /*only*/) { return to(i); });
  }

  /// It loads as many pieces at once as fit the buffer.
  template <typename From, typename To>
  __device__ void fan_out(int count, int bytes, From from, int copies, To to) {
    const int at_once = protocol::kPieceBytes / max(bytes, 1);
#pragma unroll 1
    for (int first = 0; first < count && bytes > 0 && copies > 0; first += at_once) {
      const int pieces = min(at_once, count - first);
      load_pieces(pieces, bytes, [&](int i) { return from(first + i); });
#pragma unroll 1
      for (int done = 0; done < pieces * copies; done += kWarpSize) {
        const int job = done + Warp::thread_rank();
        const int i = pieces == 1 ? 0 : job / copies;
        std::byte* row = job < pieces * copies ? to(first + i, job - i * copies) : nullptr;
        if (done == 0) await_slice(0);
        if (row != nullptr) tma::store(row, buffer() + i * bytes, bytes);
      }
      tma::commit_stores();
    }
    Warp::sync();
  }

  template <protocol::Codec C, typename To>
  __device__ static void fan_out_encoded(C /*codec*/, float global_scale, const std::byte* from,
                                         int channels, int count, To to, std::byte* scales) {
    encode_and_fan_out<C>(global_scale, from, channels, count, to, scales);
  }

  template <typename RowAt, typename TakeDot>
  __device__ static void weigh(Type type, const std::byte* from, int bytes, int count, RowAt row_at,
                               TakeDot take_dot) {
    weigh_piece(type, from, bytes, count, row_at, take_dot);
  }

  template <typename SummandAt>
  __device__ void sum(Type type, int count, int bytes, SummandAt summand_at, int in_subtotal) {
    if (count > kWarpSize) return VectorMover::sum(type, count, bytes, summand_at, in_subtotal);
    const LaneSummands summands(0, count, summand_at, in_subtotal);
    reclaim_buffer();
    with_accumulator(type, [&](auto empty) {
      if (kHasWideSlices && bytes > 2 * kNarrowVectors * kWarpBytes) {
        sum_slices<decltype(empty), kWideVectors>(summands, bytes);
      } else {
        sum_slices<decltype(empty), kNarrowVectors>(summands, bytes);
      }
    });
  }

  __device__ static void acquire() { tma::fence(); }

  __device__ static void flush() {
    tma::await_stores();
    tma::fence();
    Warp::sync();
  }

 private:
  [[nodiscard]] __device__ std::byte* buffer() const { return storage_.buffer.data(); }

  /// Waits until the warp's earlier stores have read the buffer. Its own loads from there are all
  /// in `read_slice`, which has fenced them.
  __device__ static void reclaim_buffer() {
    tma::await_stores_read();
    Warp::sync();
  }

  __device__ void await_slice(int slice) {
    tma::await_loads(storage_.barriers[slice], parities_ >> slice & 1U);
    parities_ ^= 1U << slice;
  }

  template <typename From>
  __device__ void load_pieces(int count, int bytes, From from) {
    reclaim_buffer();
    tma::Barrier& barrier = storage_.barriers[0];
    if (protocol::is_leader(Warp{})) tma::expect(barrier, count * bytes);
    Warp::sync();
    for (const int i : protocol::strided(Warp{}, count))
      tma::load(buffer() + i * bytes, from(i), bytes, barrier);
  }

  /// Walks the pieces in columns one slice wide, and each column through all summands. The queue
  /// runs ahead in that same order, and a slice is asked for again as soon as it has been read.
  template <typename Totals, int kVectors>
  __device__ void sum_slices(const LaneSummands& summands, int bytes) {
    constexpr int kSliceBytes = kVectors * kWarpBytes;
    constexpr int kSlices = protocol::kPieceBytes / kSliceBytes;
    const std::uint32_t own_bit = 1U << Warp::thread_rank();
    int ahead_column = summands.loaded == 0 ? bytes : 0;
    std::uint32_t ahead = summands.loaded;  // Those that are left in that column.
    const auto request = [&](int slice) {
      const std::uint32_t later = ahead & (ahead - 1);
      if ((ahead ^ later) == own_bit && ahead_column < bytes) {
        const int width = min(kSliceBytes, bytes - ahead_column);
        tma::expect(storage_.barriers[slice], width);
        tma::load(buffer() + slice * kSliceBytes, summands.own.from + ahead_column, width,
                  storage_.barriers[slice]);
      }
      ahead = later == 0 ? summands.loaded : later;
      ahead_column += later == 0 ? kSliceBytes : 0;
    };
#pragma unroll 1
    for (int slice = 0; slice < kSlices; ++slice) request(slice);

    int slice = 0;
    for (ColumnSum<Totals, kVectors> sum(bytes); sum.has_column(); sum.next_column()) {
#pragma unroll 1
      for (int i = 0; i < summands.count; ++i) {
        sum.add(summands, i, [&] {
          const auto vectors = read_slice<kVectors>(slice);
          request(slice);
          slice = slice + 1 == kSlices ? 0 : slice + 1;
          return vectors;
        });
      }
    }
  }

  /// Past the end of a short slice this gives stale bytes, whose totals are never stored.
  template <int kVectors>
  __device__ std::array<uint4, kVectors> read_slice(int slice) {
    await_slice(slice);
    const auto* shared = reinterpret_cast<const uint4*>(buffer() + slice * kVectors * kWarpBytes);
    std::array<uint4, kVectors> vectors{};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) vectors[v] = shared[v * kWarpSize + Warp::thread_rank()];
    // Every thread's loads must be ordered before the next TMA copy into the buffer.
    tma::fence_shared();
    Warp::sync();
    return vectors;
  }

  Storage& storage_;
  std::uint32_t parities_ = 0;  // One bit per barrier: the phase to wait for next.
};

}  // namespace shuttle::cuda_backend
