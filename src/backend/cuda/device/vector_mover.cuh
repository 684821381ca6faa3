// The mover of sm_80: 16-byte loads and stores through registers. They bypass the first-level
// cache, since nothing is read twice. Each thread has several vectors in flight.
#pragma once

#include <array>
#include <cstddef>

#include "backend/cuda/device/column_sum.cuh"
#include "backend/cuda/device/encode.cuh"
#include "backend/cuda/device/threads.cuh"
#include "backend/cuda/device/weigh.cuh"

namespace shuttle::cuda_backend {

class VectorMover {
  static constexpr int kDepth = 8;

 public:
  struct Storage {};

  __device__ explicit VectorMover(Storage& /*storage*/) {}

  template <typename From, typename To>
  __device__ static void copy(int count, int bytes, From from, To to) {
    if (bytes >= kDepth * kWarpBytes / 2)
      return fan_out(count, bytes, from, 1, [&](int i, int /*only*/) { return to(i); });
    // Short pieces fill the warp only if it runs over them as one array.
    protocol::pipeline(
        Warp{}, count * bytes / kVectorBytes,
        [&](int i) { return load(from(i * kVectorBytes / bytes) + i * kVectorBytes % bytes); },
        [&](int i, const uint4& vector) {
          store(to(i * kVectorBytes / bytes) + i * kVectorBytes % bytes, vector);
        });
  }

  template <typename From, typename To>
  __device__ static void fan_out(int count, int bytes, From from, int copies, To to) {
    for (int i = 0; i < count; ++i) {
      for (int column = 0; column < bytes; column += kDepth * kWarpBytes) {
        const int at = column + own_offset();
        const auto vectors = load<kDepth>(from(i), at, bytes);
        Warp::for_addresses(
            copies, [&](int k) -> std::byte* { return to(i, k); },
            [&](std::byte* row) { store(row, at, bytes, vectors); });
      }
    }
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
  __device__ static void sum(Type type, int count, int bytes, SummandAt summand_at,
                             int in_subtotal) {
    with_accumulator(
        type, [&](auto empty) { sum_as<decltype(empty)>(count, bytes, summand_at, in_subtotal); });
  }

  __device__ static void acquire() {}
  __device__ static void flush() { Warp::sync(); }

 private:
  __device__ static int own_offset() { return Warp::thread_rank() * kVectorBytes; }

  __device__ static uint4 load(const std::byte* from) {
    return __ldcg(reinterpret_cast<const uint4*>(from));
  }
  __device__ static void store(std::byte* to, const uint4& vector) {
    __stcg(reinterpret_cast<uint4*>(to), vector);
  }

  /// This thread's next `kCount` vectors from offset `at`; zeros past the end.
  template <std::size_t kCount>
  __device__ static std::array<uint4, kCount> load(const std::byte* from, int at, int bytes) {
    std::array<uint4, kCount> vectors{};
#pragma unroll
    for (uint4& vector : vectors) {
      if (at < bytes) vector = load(from + at);
      at += kWarpBytes;
    }
    return vectors;
  }

  template <std::size_t kCount>
  __device__ static void store(std::byte* to, int at, int bytes,
                               const std::array<uint4, kCount>& vectors) {
#pragma unroll
    for (const uint4& vector : vectors) {
      if (at < bytes) store(to + at, vector);
      at += kWarpBytes;
    }
  }

  /// Loads from several pieces at once, and then adds them in order.
  template <typename Totals, typename SummandAt>
  __device__ static void sum_as(int count, int bytes, SummandAt summand_at, int in_subtotal) {
    constexpr int kWide = 2;
    constexpr int kPieces = kDepth / kWide;
    LaneSummands summands(0, count, summand_at, in_subtotal);
    for (ColumnSum<Totals, kWide> sum(bytes); sum.has_column(); sum.next_column()) {
#pragma unroll 1
      for (int next = 0; next < count; next += kPieces) {
        const int first = next % kWarpSize;
        if (first == 0 && count > kWarpSize) summands = {next, count, summand_at, in_subtotal};
        std::array<std::array<uint4, kWide>, kPieces> loaded{};
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          const std::byte* from = Warp::from_lane(summands.own.from, first + i);
          if (from != nullptr) loaded[i] = load<kWide>(from, sum.own_offset(), bytes);
        }
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          if (first + i < summands.count) sum.add(summands, first + i, [&] { return loaded[i]; });
        }
      }
    }
  }
};

}  // namespace shuttle::cuda_backend
