// What both movers' `sum` does with a column of the pieces, once a warp has it in registers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cuda/device/accumulator.cuh"
#include "backend/cuda/device/threads.cuh"
#include "protocol/throughput/mover.hpp"

namespace shuttle::cuda_backend {

/// Up to 32 consecutive summands, one in each lane. A sum goes through them for every column, and
/// a shuffle or a bit costs far less than to work one out again.
struct LaneSummands {
  protocol::throughput::Summand own{};
  int count;
  // A bit for each summand.
  std::uint32_t loaded;  // It is a piece in memory, and not the subtotal.
  std::uint32_t ending;  // It is the last of a sum, or of the subtotal.
  bool weighted;         // Whether any has a factor.

  template <typename SummandAt>
  __device__ LaneSummands(int first, int all, SummandAt summand_at, int in_subtotal) {
    const int i = first + Warp::thread_rank();
    if (i < all) own = summand_at(i);
    count = __popc(Warp::ballot(i < all));
    loaded = Warp::ballot(own.from != nullptr);
    ending = Warp::ballot(own.to != nullptr || i + 1 == in_subtotal);
    weighted = Warp::ballot(own.factor != 1) != 0;
  }

  [[nodiscard]] __device__ bool is_loaded(int i) const { return (loaded >> i & 1U) != 0; }
};

/// A thread has `kVectors` of the column, a warp's width apart.
template <typename Totals, int kVectors>
class ColumnSum {
 public:
  using Vectors = std::array<uint4, kVectors>;

  /// The column starts at byte `column` of pieces of `bytes`.
  __device__ ColumnSum(int column, int bytes)
      : at_(column + Warp::thread_rank() * kVectorBytes), bytes_(bytes) {}

  /// `load()` gives the summand's vectors, if it has any in memory.
  template <typename Load>
  __device__ __forceinline__ void add(const LaneSummands& summands, int i, Load load) {
    if (!summands.is_loaded(i)) {
      add_vectors(subtotal_);
    } else if (const Vectors vectors = load(); summands.weighted) {
      add_vectors(vectors, __shfl_sync(Warp::kEveryone, summands.own.factor, i));
    } else {
      add_vectors(vectors);
    }
    if ((summands.ending >> i & 1U) != 0) finish(Warp::from_lane(summands.own.to, i));
  }

 private:
  __device__ __forceinline__ void add_vectors(const Vectors& vectors, auto... factor) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) totals_[v].add(vectors[v], factor...);
  }

  __device__ __forceinline__ void finish(std::byte* to) {
    if (to == nullptr) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) subtotal_[v] = totals_[v].rounded();
    } else {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const int at = at_ + v * kWarpSize * kVectorBytes;
        if (at < bytes_) __stcg(reinterpret_cast<uint4*>(to + at), totals_[v].rounded());
      }
    }
    totals_ = {};
  }

  std::array<Totals, kVectors> totals_{};
  Vectors subtotal_{};
  int at_;
  int bytes_;
};

}  // namespace shuttle::cuda_backend
