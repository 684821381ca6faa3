// What both movers' `sum` does with a column of the pieces, once a warp has it in registers.
#pragma once

#include <array>
#include <cstddef>

#include "backend/cuda/device/accumulator.cuh"
#include "backend/cuda/device/threads.cuh"
#include "protocol/throughput/mover.hpp"

namespace shuttle::cuda_backend {

/// A thread has `kVectors` of the column, a warp's width apart.
template <typename Totals, int kVectors>
class ColumnSum {
 public:
  using Vectors = std::array<uint4, kVectors>;

  /// The column starts at byte `column` of pieces of `bytes`.
  __device__ ColumnSum(int column, int bytes)
      : at_(column + Warp::thread_rank() * kVectorBytes), bytes_(bytes) {}

  [[nodiscard]] __device__ const Vectors& subtotal() const { return subtotal_; }

  __device__ __forceinline__ void add(const Vectors& vectors,
                                      const protocol::throughput::Summand& summand,
                                      bool ends_subtotal) {
    if (summand.factor == 1) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) totals_[v].add(vectors[v]);
    } else {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) totals_[v].add(vectors[v], summand.factor);
    }
    if (!ends_subtotal && summand.to == nullptr) return;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const uint4 rounded = totals_[v].rounded();
      const int at = at_ + v * kWarpSize * kVectorBytes;
      if (ends_subtotal) {
        subtotal_[v] = rounded;
      } else if (at < bytes_) {
        __stcg(reinterpret_cast<uint4*>(summand.to + at), rounded);
      }
      totals_[v] = {};
    }
  }

 private:
  std::array<Totals, kVectors> totals_{};
  Vectors subtotal_{};
  int at_;
  int bytes_;
};

}  // namespace shuttle::cuda_backend
