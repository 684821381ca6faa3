// Both movers' `weigh`. It computes on every byte, and so goes through registers.
#pragma once

#include <array>
#include <cstddef>

#include "backend/cuda/device/accumulator.cuh"
#include "backend/cuda/device/threads.cuh"
#include "protocol/throughput/mover.hpp"

namespace shuttle::cuda_backend {

/// It walks the piece in columns, and holds each while it goes through the rows. So the piece,
/// which may be on another GPU, is read once.
template <typename Totals, typename RowAt, typename TakeDot>
__device__ void weigh_as(const std::byte* from, int bytes, int count, RowAt row_at,
                         TakeDot take_dot) {
  constexpr int kDepth = 8;
  const int lane = Warp::thread_rank();
  float own_dot = 0;  // Thread k keeps that of row k.
  for (int column = 0; column < bytes; column += kDepth * kWarpBytes) {
    const auto offset = [&](int v) { return column + v * kWarpBytes + lane * kVectorBytes; };
    const auto load = [&](const std::byte* row) {
      std::array<uint4, kDepth> vectors{};
#pragma unroll
      for (int v = 0; v < kDepth; ++v) {
        if (row != nullptr && offset(v) < bytes)
          vectors[v] = __ldcg(reinterpret_cast<const uint4*>(row + offset(v)));
      }
      return vectors;
    };
    const auto piece = load(from);
#pragma unroll 1
    for (int k = 0; k < count; ++k) {
      const protocol::throughput::WeightedRow row = row_at(k);
      if (row.to == nullptr) continue;
      const auto other = load(row.other);
      float dot = 0;
#pragma unroll
      for (int v = 0; v < kDepth; ++v) {
        if (offset(v) < bytes)
          __stcg(reinterpret_cast<uint4*>(row.to + offset(v)),
                 Totals::scaled(piece[v], row.factor));
      }
#pragma unroll
      for (int v = 0; v < kDepth; ++v) dot += Totals::dot(piece[v], other[v]);
#pragma unroll
      for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
        dot += __shfl_xor_sync(Warp::kEveryone, dot, distance);
      if (lane == k) own_dot += dot;
    }
  }
  if (lane < count && row_at(lane).other != nullptr) take_dot(lane, own_dot);
}

template <typename RowAt, typename TakeDot>
__device__ void weigh_piece(Type type, const std::byte* from, int bytes, int count, RowAt row_at,
                            TakeDot take_dot) {
  with_accumulator(
      type, [&](auto empty) { weigh_as<decltype(empty)>(from, bytes, count, row_at, take_dot); });
}

}  // namespace shuttle::cuda_backend
