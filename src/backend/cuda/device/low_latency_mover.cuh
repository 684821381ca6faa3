// Low-latency rows on a GPU. A warp holds its piece in registers, so there is one path for all
// GPUs.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <array>
#include <bit>
#include <cstdint>

#include "backend/cuda/device/accumulator.cuh"
#include "backend/cuda/device/threads.cuh"
#include "protocol/low_latency/mover.hpp"

namespace shuttle::cuda_backend {

/// It holds a piece of at most `kPieceBytes`, in a block of `kThreads`.
template <int kPieceBytes, int kThreads>
class LowLatencyMover {
 public:
  /// To be quantised, a lane's two vectors of a step are adjacent, and become one. Otherwise they
  /// lie a warp apart, so that each store fills whole sectors.
  __device__ void fetch(const std::byte* from, int bytes, bool quantised) {
    vectors_ = bytes / kVectorBytes;
    if (quantised) {
      load<2, 1>(from);
    } else {
      load<1, kWarpSize>(from);
    }
  }

  template <typename To>
  __device__ void scatter(int count, To to, int offset) const {
    for (const int index : protocol::range(count)) {
      auto* target = reinterpret_cast<uint4*>(to(index) + offset) + Warp::thread_rank();
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i * kWarpSize < vectors_ - Warp::thread_rank()) target[i * kWarpSize] = held_[i];
      }
    }
  }

  template <typename To>
  __device__ void scatter_fp8(int count, To to, protocol::low_latency::PacketLayout packet_layout,
                              int offset, int scales_offset, bool power_of_two) const {
#pragma unroll
    for (int step = 0; step < kHeld / 2; ++step) {
      if (step * kStepVectors >= vectors_) break;
      const uint4& low = held_[2 * step];
      const uint4& high = held_[2 * step + 1];
      const protocol::Scale scale = protocol::scale_for(largest_in_group(low, high), power_of_two);
      const float times = scale.multiplier;
      const uint4 values{to_fp8(low.x, low.y, times), to_fp8(low.z, low.w, times),
                         to_fp8(high.x, high.y, times), to_fp8(high.z, high.w, times)};
      const int vector = step * kWarpSize + Warp::thread_rank();
      for (const int index : protocol::range(2 * vector < vectors_ ? count : 0)) {
        std::byte* slot = to(index);
        *reinterpret_cast<uint4*>(slot + packet_layout(offset + vector * kVectorBytes)) = values;
        if (vector % kGroupLanes != 0) continue;
        *reinterpret_cast<float*>(slot + packet_layout(scales_offset + vector / kGroupLanes * 4)) =
            scale.stored;
      }
    }
  }

  template <protocol::Variant V>
  __device__ static void weighted_sum(Type type, const protocol::low_latency::Summands<V>& summands,
                                      std::byte* to) {
    with_accumulator(type, [&](const auto empty) {
      for (int vector = summands.first_vector + Block<kThreads>::thread_rank();
           vector < summands.last_vector; vector += kThreads) {
        auto total = empty;
        for (int first = 0; first < summands.count; first += kTerms) {
          protocol::keep_rolled(first);
          add_rows(total, summands.list + first,
                   summands.slots + summands.packet_layout(vector * kVectorBytes));
        }
        reinterpret_cast<uint4*>(to)[vector] = total.rounded();
      }
    });
  }

 private:
  static constexpr int kStepVectors = protocol::low_latency::kStepBytes / kVectorBytes;
  static constexpr int kHeld = 2 * kPieceBytes / protocol::low_latency::kStepBytes;
  static constexpr int kGroupLanes = protocol::kGroupChannels / kVectorBytes;
  static constexpr int kTerms = 8;
  static_assert(kMaxTopK % kTerms == 0);
  static_assert(kStepVectors == 2 * kWarpSize);

  /// Rows are read once, so they are the first that L2 should let go. A lane past the piece's end
  /// keeps what it held: it stores nothing, and is in no group with a lane that does.
  template <int kLaneVectors, int kApart>
  __device__ void load(const std::byte* from) {
    const int first = kLaneVectors * Warp::thread_rank();
    const uint4* source = reinterpret_cast<const uint4*>(from) + first;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int vector = i / 2 * kStepVectors + i % 2 * kApart;
      if (vector < vectors_ - first) held_[i] = __ldcs(source + vector);
    }
  }

  /// Both kinds of maximum pass over NaN.
  __device__ static float largest_in_group(const uint4& low, const uint4& high) {
    const auto of = [](std::uint32_t a, std::uint32_t b) {
      return __hmax2(__habs2(as_pair(a)), __habs2(as_pair(b)));
    };
    const __nv_bfloat162 pair = __hmax2(__hmax2(of(low.x, low.y), of(low.z, low.w)),
                                        __hmax2(of(high.x, high.y), of(high.z, high.w)));
    float largest = fmaxf(__low2float(pair), __high2float(pair));
#pragma unroll
    for (int apart = 1; apart < kGroupLanes; apart *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(Warp::kEveryone, largest, apart));
    }
    return largest;
  }

  __device__ static __nv_bfloat162 as_pair(std::uint32_t bits) {
    return __nv_bfloat162_raw{static_cast<std::uint16_t>(bits),
                              static_cast<std::uint16_t>(bits >> 16U)};
  }

  /// Four bfloat16 values, multiplied and rounded to E4M3.
  __device__ static std::uint32_t to_fp8(std::uint32_t first, std::uint32_t second, float times) {
    const auto convert = [&](std::uint32_t bits) -> std::uint32_t {
      const float2 pair{__uint_as_float(bits << 16U) * times,
                        __uint_as_float(bits & 0xffff'0000U) * times};
      return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
    };
    return convert(first) | convert(second) << 16U;
  }

  /// Adds one vector of several rows, whose loads are in flight together. An absent one adds zero.
  template <typename Total, typename Summand>
  __device__ static void add_rows(Total& total, const Summand* list, const std::byte* slots) {
    std::array<Summand, kTerms> terms{};
    std::array<uint4, kTerms> rows{};
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      terms[i] = protocol::load_whole<Summand>(list + i);
      if (terms[i].present())
        rows[i] = __ldcs(reinterpret_cast<const uint4*>(slots + terms[i].offset));
    }
#pragma unroll
    for (int i = 0; i < kTerms; ++i) total.add(rows[i], terms[i].weight);
  }

  std::array<uint4, kHeld> held_{};
  int vectors_ = 0;
};

}  // namespace shuttle::cuda_backend
