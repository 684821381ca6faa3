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
  bool has_subtotal;

  template <typename SummandAt>
  __device__ LaneSummands(int first, int all, SummandAt summand_at, int in_subtotal)
      : has_subtotal(in_subtotal > 0) {
    const int i = first + Warp::thread_rank();
    if (i < all) own = summand_at(i);
    count = __popc(Warp::ballot(i < all));
    loaded = Warp::ballot(own.from != nullptr);
    ending = Warp::ballot(own.to != nullptr || i + 1 == in_subtotal);
    weighted = Warp::ballot(own.factor != 1) != 0;
  }

  [[nodiscard]] __device__ bool is_loaded(int i) const { return (loaded >> i & 1U) != 0; }
};

/// It walks pieces of `bytes` in columns. A thread has `kVectors` of each, a warp's width apart.
template <typename Totals, int kVectors>
class ColumnSum {
 public:
  using Vectors = std::array<uint4, kVectors>;

  __device__ explicit ColumnSum(int bytes) : bytes_(bytes) {}

  [[nodiscard]] __device__ bool has_column() const { return column_ < bytes_; }
  /// The list's last summand has ended a sum, and so the totals are zero again.
  __device__ void next_column() { column_ += kVectors * kWarpBytes; }
  [[nodiscard]] __device__ int own_offset() const {
    return column_ + Warp::thread_rank() * kVectorBytes;
  }

  /// `load()` gives the summand's vectors, if it has any in memory.
  template <typename Load>
  __device__ __forceinline__ void add(const LaneSummands& summands, int i, Load load) {
    if (!summands.is_loaded(i)) {
      if (summands.has_subtotal) add_vectors(subtotal_);
    } else if (const Vectors vectors = load(); summands.weighted) {
      add_vectors(vectors, __shfl_sync(Warp::kEveryone, summands.own.factor, i));
    } else {
      add_vectors(vectors);
    }
    if ((summands.ending >> i & 1U) == 0) return;
    std::byte* to = Warp::from_lane(summands.own.to, i);
    if (summands.has_subtotal && to == nullptr) {
      subtotal_ = rounded();
    } else {
      store(reinterpret_cast<uint4*>(to + own_offset()), rounded());
    }
    totals_ = {};
  }

 private:
  __device__ __forceinline__ void add_vectors(const Vectors& vectors, auto... factor) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) totals_[v].add(vectors[v], factor...);
  }

  [[nodiscard]] __device__ __forceinline__ Vectors rounded() const {
    Vectors vectors{};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) vectors[v] = totals_[v].rounded();
    return vectors;
  }

  __device__ __forceinline__ void store(uint4* to, const Vectors& vectors) const {
    if (column_ + kVectors * kWarpBytes <= bytes_) {  // The usual column needs no test for each.
#pragma unroll
      for (int v = 0; v < kVectors; ++v) __stcg(to + v * kWarpSize, vectors[v]);
      return;
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (own_offset() + v * kWarpBytes < bytes_) __stcg(to + v * kWarpSize, vectors[v]);
    }
  }

  std::array<Totals, kVectors> totals_{};
  Vectors subtotal_{};
  int column_ = 0;
  int bytes_;
};

}  // namespace shuttle::cuda_backend
