// The mover of sm_90 and later. Each warp has a buffer in shared memory, and its first thread
// issues the TMA copies. Each warp has one piece in flight.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cuda/device/column_sum.cuh"
#include "backend/cuda/device/quantise.cuh"
#include "backend/cuda/device/threads.cuh"
#include "backend/cuda/device/tma.cuh"
#include "backend/cuda/device/weigh.cuh"
#include "protocol/throughput/mover.hpp"

namespace shuttle::cuda_backend {

class TmaMover {
  // For sums the buffer is a queue of slices, each with its own barrier.
  static constexpr int kSliceBytes = 2048;
  static constexpr int kSlices = protocol::kPieceBytes / kSliceBytes;
  static constexpr int kVectorsPerSlice = kSliceBytes / kVectorBytes / kWarpSize;  // Per thread.

 public:
  struct alignas(128) Storage {
    std::array<std::byte, protocol::kPieceBytes> buffer;
    std::array<tma::Barrier, kSlices> barriers;
  };

  __device__ explicit TmaMover(Storage& storage) : storage_(storage) {
    if (drives()) {
      for (tma::Barrier& barrier : storage.barriers) tma::init(barrier);
    }
    Warp::sync();
  }

  __device__ void fetch(const std::byte* from, int bytes) {
    bytes_ = bytes;
    load_pieces(1, bytes, [&](int /*i*/) { return from; });
  }

  template <typename To>
  __device__ void scatter(int count, To to) {
    store_pieces(count, bytes_, 0, to);
  }

  template <typename To>
  __device__ static void scatter_fp8(Quantization kind, const std::byte* from, int bytes, int count,
                                     To to, std::byte* scales) {
    scatter_quantised(kind, from, bytes, count, to, scales);
  }

  template <typename From, typename To>
  __device__ void copy(int count, int bytes, From from, To to) {
    const int at_once = protocol::kPieceBytes / max(bytes, 1);
    for (int first = 0; first < count; first += at_once) {
      const int pieces = min(at_once, count - first);
      load_pieces(pieces, bytes, [&](int i) { return from(first + i); });
      store_pieces(pieces, bytes, bytes, [&](int i) { return to(first + i); });
    }
  }

  template <typename From, typename To>
  __device__ void fan_out(int count, int bytes, From from, int copies, To to) {
    const int at_once = protocol::kPieceBytes / max(bytes, 1);
    for (int first = 0; first < count && bytes > 0; first += at_once) {
      const int pieces = min(at_once, count - first);
      load_pieces(pieces, bytes, [&](int i) { return from(first + i); });
      await_slice(0);
      if (drives()) {
        for (int i = 0; i < pieces; ++i) {
          for (int k = 0; k < copies; ++k) {
            if (std::byte* row = to(first + i, k)) tma::store(row, buffer() + i * bytes, bytes);
          }
        }
        tma::commit_stores();
      }
      Warp::sync();
    }
  }

  template <typename RowAt, typename TakeDot>
  __device__ static void weigh(Type type, const std::byte* from, int bytes, int count, RowAt row_at,
                               TakeDot take_dot) {
    weigh_piece(type, from, bytes, count, row_at, take_dot);
  }

  template <typename SummandAt>
  __device__ void sum(Type type, int count, int bytes, SummandAt summand_at, int in_subtotal) {
    reclaim_buffer();
    with_accumulator(type, [&](auto empty) {
      sum_slices<decltype(empty)>(count, bytes, summand_at, in_subtotal);
    });
  }

  __device__ void acquire() const {
    if (drives()) tma::fence();
  }

  __device__ void flush() const {
    if (drives()) {
      tma::await_stores();
      tma::fence();
    }
    Warp::sync();
  }

 private:
  __device__ static bool drives() { return Warp::thread_rank() == 0; }
  [[nodiscard]] __device__ std::byte* buffer() const { return storage_.buffer.data(); }

  /// Waits until the warp's earlier stores have read the buffer. Its own loads from there are all
  /// in `read_slice`, which has fenced them.
  __device__ void reclaim_buffer() const {
    if (drives()) tma::await_stores_read();
    Warp::sync();
  }

  __device__ void await_slice(int slice) {
    tma::await_loads(storage_.barriers[slice], parities_ >> slice & 1U);
    parities_ ^= 1U << slice;
  }

  template <typename From>
  __device__ void load_pieces(int count, int bytes, From from) {
    reclaim_buffer();
    if (!drives()) return;
    tma::Barrier& barrier = storage_.barriers[0];
    tma::expect(barrier, count * bytes);
    for (int i = 0; i < count && bytes > 0; ++i) {
      tma::load(buffer() + i * bytes, from(i), bytes, barrier);
    }
  }

  template <typename To>
  __device__ void store_pieces(int count, int bytes, int stride, To to) {
    await_slice(0);
    if (drives()) {
      for (int i = 0; i < count && bytes > 0; ++i) {
        if (std::byte* row = to(i)) tma::store(row, buffer() + i * stride, bytes);
      }
      tma::commit_stores();
    }
    Warp::sync();
  }

  /// Walks the pieces in columns one slice wide, and each column through all summands. The queue
  /// runs ahead in that same order, and a slice is asked for again as soon as it has been read.
  template <typename Totals, typename SummandAt>
  __device__ void sum_slices(int count, int bytes, SummandAt summand_at, int in_subtotal) {
    int ahead_column = count == 0 ? bytes : 0;
    int ahead = 0;
    const auto request = [&](int slice) {
      for (bool asked = false; !asked && ahead_column < bytes;) {
        const std::byte* from = summand_at(ahead).from;
        asked = from != nullptr;
        if (asked && drives()) {
          const int width = min(kSliceBytes, bytes - ahead_column);
          tma::expect(storage_.barriers[slice], width);
          tma::load(buffer() + slice * kSliceBytes, from + ahead_column, width,
                    storage_.barriers[slice]);
        }
        if (++ahead == count) {
          ahead = 0;
          ahead_column += kSliceBytes;
        }
      }
    };
#pragma unroll 1
    for (int slice = 0; slice < kSlices; ++slice) request(slice);

    int slice = 0;
    for (int column = 0; column < bytes; column += kSliceBytes) {
      ColumnSum<Totals, kVectorsPerSlice> sum(column, bytes);
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const protocol::throughput::Summand summand = summand_at(i);
        auto vectors = sum.subtotal();
        if (summand.from != nullptr) {
          vectors = read_slice(slice);
          request(slice);
          slice = slice + 1 == kSlices ? 0 : slice + 1;
        }
        sum.add(vectors, summand, i + 1 == in_subtotal);
      }
    }
  }

  /// Past the end of a short slice this gives stale bytes, whose totals are never stored.
  __device__ std::array<uint4, kVectorsPerSlice> read_slice(int slice) {
    await_slice(slice);
    const auto* shared = reinterpret_cast<const uint4*>(buffer() + slice * kSliceBytes);
    std::array<uint4, kVectorsPerSlice> vectors{};
#pragma unroll
    for (int v = 0; v < kVectorsPerSlice; ++v)
      vectors[v] = shared[v * kWarpSize + Warp::thread_rank()];
    // Every thread's loads must be ordered before the next TMA copy into the buffer.
    tma::fence_shared();
    Warp::sync();
    return vectors;
  }

  Storage& storage_;
  std::uint32_t parities_ = 0;  // One bit per barrier: the phase to wait for next.
  int bytes_ = 0;               // Of the fetched piece.
};

}  // namespace shuttle::cuda_backend
