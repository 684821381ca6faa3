// From bfloat16 to E4M3, in registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cuda/device/threads.cuh"
#include "protocol/format/fp8.hpp"

namespace shuttle::cuda_backend {

/// The lanes that hold one group of channels.
inline constexpr int kGroupLanes = protocol::kGroupChannels / protocol::kVectorBytes;

__device__ inline __nv_bfloat162 as_pair(std::uint32_t bits) {
  return __nv_bfloat162_raw{static_cast<std::uint16_t>(bits),
                            static_cast<std::uint16_t>(bits >> 16U)};
}

/// Both kinds of maximum pass over NaN.
__device__ inline float largest_in_group(const uint4& low, const uint4& high) {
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

/// Four bfloat16 values, multiplied and rounded to E4M3.
__device__ inline std::uint32_t to_fp8(std::uint32_t first, std::uint32_t second, float times) {
  const auto convert = [&](std::uint32_t bits) -> std::uint32_t {
    const float2 pair{__uint_as_float(bits << 16U) * times,
                      __uint_as_float(bits & 0xffff'0000U) * times};
    return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
  };
  return convert(first) | convert(second) << 16U;
}

struct Fp8Vector {
  uint4 values;
  float scale;  // Of their group.
};

/// The whole warp calls this, each lane with 16 consecutive channels.
__device__ __forceinline__ Fp8Vector quantise(const uint4& low, const uint4& high,
                                              bool power_of_two) {
  const protocol::Scale scale = protocol::scale_for(largest_in_group(low, high), power_of_two);
  const float times = scale.multiplier;
  return {{to_fp8(low.x, low.y, times), to_fp8(low.z, low.w, times), to_fp8(high.x, high.y, times),
           to_fp8(high.z, high.w, times)},
          scale.stored};
}

/// Both throughput movers' `fan_out_fp8`.
template <typename To>
__device__ void fan_out_quantised(Quantization kind, const std::byte* from, int bytes, int count,
                                  To to, std::byte* scales) {
  constexpr int kDepth = 7;
  const int vectors = bytes / protocol::kVectorBytes;
  const auto* pairs = reinterpret_cast<const std::array<uint4, 2>*>(from);
  for (int first = 0; first < vectors; first += kDepth * kWarpSize) {
    const auto vector = [&](int v) { return first + v * kWarpSize + Warp::thread_rank(); };
    std::array<uint4, kDepth> values{};
    std::array<uint4, kDepth> high{};
#pragma unroll
    for (int v = 0; v < kDepth; ++v) {
      if (vector(v) >= vectors) continue;
      values[v] = __ldcs(pairs[vector(v)].data());
      high[v] = __ldcs(pairs[vector(v)].data() + 1);
    }
#pragma unroll
    for (int v = 0; v < kDepth; ++v) {
      const Fp8Vector made = quantise(values[v], high[v], kind != Quantization::kPlain);
      values[v] = made.values;
      if (vector(v) < vectors && vector(v) % kGroupLanes == 0)
        protocol::store_scale(kind, scales, vector(v) / kGroupLanes, made.scale);
    }
    Warp::for_addresses(count, to, [&](std::byte* row) {
#pragma unroll
      for (int v = 0; v < kDepth; ++v) {
        if (vector(v) < vectors) __stcg(reinterpret_cast<uint4*>(row) + vector(v), values[v]);
      }
    });
  }
  Warp::sync();
}

}  // namespace shuttle::cuda_backend
