// Runs a codec on bfloat16 channels in registers.
#pragma once

#include <cuda_bf16.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backend/cuda/device/threads.cuh"
#include "protocol/format/format.hpp"

namespace shuttle::cuda_backend {

/// A lane encodes this many consecutive channels at a time, which it loads as two vectors.
inline constexpr int kLaneChannels = 16;

/// The lanes that hold one group.
template <protocol::Codec C>
inline constexpr int kGroupLanes = C::kGroup / kLaneChannels;

template <protocol::Codec C>
struct Encoded {
  using Values = std::conditional_t<C::Element::kBits == 8, uint4, uint2>;

  Values values;
  C::Stored scale;  // Of their group.
};

using ChannelPairs = std::array<std::uint32_t, kLaneChannels / 2>;

template <protocol::Codec C>
__device__ float largest_in_group(const ChannelPairs& pairs) {
  const auto larger = [](const __nv_bfloat162& a, const __nv_bfloat162& b) {
    return C::kSeesNan ? __hmax2_nan(a, b) : __hmax2(a, b);
  };
  const auto sizes = [&](int i) {
    return __habs2(__nv_bfloat162_raw{static_cast<std::uint16_t>(pairs[i]),
                                      static_cast<std::uint16_t>(pairs[i] >> 16U)});
  };
  const auto of_four = [&](int i) {
    return larger(larger(sizes(i), sizes(i + 1)), larger(sizes(i + 2), sizes(i + 3)));
  };
  __nv_bfloat162 largest = larger(of_four(0), of_four(4));
#pragma unroll
  for (int apart = 1; apart < kGroupLanes<C>; apart *= 2)
    largest = larger(largest, __shfl_xor_sync(Warp::kEveryone, largest, apart));
  return __low2float(larger(largest, __lowhigh2highlow(largest)));
}

/// The whole warp calls this, each lane with its channels.
template <protocol::Codec C>
__device__ __forceinline__ Encoded<C> encode(const uint4& low, const uint4& high,
                                             float global_scale) {
  constexpr int kPairBits = 2 * C::Element::kBits;
  const ChannelPairs pairs{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  const auto scale = C::scale(largest_in_group<C>(pairs), global_scale);
  std::array<std::uint32_t, sizeof(typename Encoded<C>::Values) / 4> words{};
#pragma unroll
  for (int i = 0; i < kLaneChannels / 2; ++i) {
    words[i * kPairBits / 32] |=
        C::Element::narrow(__uint_as_float(pairs[i] << 16U) * scale.multiplier,
                           __uint_as_float(pairs[i] & 0xffff'0000U) * scale.multiplier)
        << (i * kPairBits % 32);
  }
  if constexpr (C::Element::kBits == 8) {
    return {{words[0], words[1], words[2], words[3]}, scale.stored};
  } else {
    return {{words[0], words[1]}, scale.stored};
  }
}

/// Both throughput movers' `fan_out_encoded`.
template <protocol::Codec C, typename To>
__device__ void encode_and_fan_out(float global_scale, const std::byte* from, int channels,
                                   int count, To to, std::byte* scales) {
  using Values = Encoded<C>::Values;
  constexpr int kDepth = 7;
  const int units = channels / kLaneChannels;
  const auto* vectors = reinterpret_cast<const std::array<uint4, 2>*>(from);
  for (int first = 0; first < units; first += kDepth * kWarpSize) {
    const auto unit = [&](int v) { return first + v * kWarpSize + Warp::thread_rank(); };
    std::array<uint4, kDepth> low{};
    std::array<uint4, kDepth> high{};
#pragma unroll
    for (int v = 0; v < kDepth; ++v) {
      if (unit(v) >= units) continue;
      low[v] = __ldcs(vectors[unit(v)].data());
      high[v] = __ldcs(vectors[unit(v)].data() + 1);
    }
    std::array<Values, kDepth> values{};
#pragma unroll
    for (int v = 0; v < kDepth; ++v) {
      const Encoded<C> made = encode<C>(low[v], high[v], global_scale);
      values[v] = made.values;
      if (unit(v) < units && unit(v) % kGroupLanes<C> == 0)
        reinterpret_cast<C::Stored*>(scales)[unit(v) / kGroupLanes<C>] = made.scale;
    }
    Warp::for_addresses(count, to, [&](std::byte* row) {
#pragma unroll
      for (int v = 0; v < kDepth; ++v) {
        if (unit(v) < units) __stcg(reinterpret_cast<Values*>(row) + unit(v), values[v]);
      }
    });
  }
  Warp::sync();
}

}  // namespace shuttle::cuda_backend
