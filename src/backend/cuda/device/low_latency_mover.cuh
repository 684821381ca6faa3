// Low-latency rows on a GPU. A warp holds its piece in registers, so there is one path for all
// GPUs.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "backend/cuda/device/accumulator.cuh"
#include "backend/cuda/device/encode.cuh"
#include "backend/cuda/device/threads.cuh"
#include "protocol/low_latency/mover.hpp"

namespace shuttle::cuda_backend {

/// It holds a piece of at most `kPieceBytes`, in a block of `kThreads`.
template <int kPieceBytes, int kThreads>
class LowLatencyMover {
 public:
  /// To be encoded, a lane's two vectors of a step are adjacent. Otherwise they
  /// lie a warp apart, so that each store fills whole sectors.
  __device__ void fetch(const std::byte* from, int bytes, bool encoded) {
    vectors_ = bytes / kVectorBytes;
    if (encoded) {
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

  template <protocol::Codec C, typename To>
  __device__ void scatter_encoded(C /*codec*/, float global_scale, int count, To to,
                                  protocol::low_latency::PacketLayout packet_layout, int offset,
                                  int scales_offset) const {
#pragma unroll
    for (int step = 0; step < kHeld / 2; ++step) {
      if (step * kStepVectors >= vectors_) break;
      const Encoded<C> made = encode<C>(held_[2 * step], held_[2 * step + 1], global_scale);
      const int unit = step * kWarpSize + Warp::thread_rank();
      const int values_at = packet_layout(offset + unit * sizeof(made.values));
      const int scale_at =
          packet_layout(scales_offset + unit / kGroupLanes<C> * sizeof(made.scale));
      for (const int index : protocol::range(2 * unit < vectors_ ? count : 0)) {
        std::byte* slot = to(index);
        *reinterpret_cast<Encoded<C>::Values*>(slot + values_at) = made.values;
        if (unit % kGroupLanes<C> == 0) *reinterpret_cast<C::Stored*>(slot + scale_at) = made.scale;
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
