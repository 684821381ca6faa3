// The protocol's thread groups on a GPU.
#pragma once

#include <cstdint>

#include "protocol/base/thread_group.hpp"

namespace shuttle::cuda_backend {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpBytes = kWarpSize * protocol::kVectorBytes;  // With a vector each.

struct Warp {
  static constexpr unsigned kEveryone = 0xffff'ffff;

  __device__ static int thread_rank() { return static_cast<int>(threadIdx.x % kWarpSize); }
  __host__ __device__ static constexpr int size() { return kWarpSize; }
  __device__ static void sync() { __syncwarp(); }
  __device__ static bool all(bool vote) {
    __syncwarp();  // A vote alone does not order memory.
    return __all_sync(kEveryone, vote) != 0;
  }
  __device__ static std::uint32_t ballot(bool vote) { return __ballot_sync(kEveryone, vote); }
  __device__ static std::uint32_t reduce_or(std::uint32_t bits) {
    return __reduce_or_sync(kEveryone, bits);
  }
  __device__ static std::uint64_t reduce_max(std::uint64_t value) {
    const std::uint32_t high =
        __reduce_max_sync(kEveryone, static_cast<std::uint32_t>(value >> 32U));
    const auto low = static_cast<std::uint32_t>(value >> 32U == high ? value : 0);
    return std::uint64_t{high} << 32U | __reduce_max_sync(kEveryone, low);
  }
  __device__ static int broadcast(int value) { return __shfl_sync(kEveryone, value, 0); }

  template <typename T>
  __device__ static T* from_lane(T* address, int lane) {
    return reinterpret_cast<T*>(  // NOLINT(performance-no-int-to-ptr): only integers shuffle.
        __shfl_sync(kEveryone, reinterpret_cast<unsigned long long>(address), lane));
  }

  /// Calls `use` on all threads with each `address_at(i)` that is not null. They find those in
  /// parallel: a warp runs so few instructions at once that a loop would take longer than a copy.
  template <typename AddressAt, typename Use>
  __device__ static void for_addresses(int count, AddressAt address_at, Use use) {
#pragma unroll 1
    for (int first = 0; first < count; first += kWarpSize) {
      const int i = first + thread_rank();
      const auto own = i < count ? address_at(i) : nullptr;
      for (std::uint32_t left = ballot(own != nullptr); left != 0; left &= left - 1)
        use(from_lane(own, __ffs(static_cast<int>(left)) - 1));
    }
  }

  /// This warp's index in its block. Through a shuffle, the compiler knows that it is uniform.
  __device__ static int index() { return broadcast(static_cast<int>(threadIdx.x / kWarpSize)); }
};

template <int kThreads>
struct Block {
  __device__ static int thread_rank() { return static_cast<int>(threadIdx.x); }
  __host__ __device__ static constexpr int size() { return kThreads; }
  __device__ static void sync() { __syncthreads(); }
  __device__ static bool all(bool vote) { return __syncthreads_and(vote) != 0; }

  __device__ static int index() { return static_cast<int>(blockIdx.x); }
  __device__ static int count() { return static_cast<int>(gridDim.x); }
  __device__ static Warp warp() { return {}; }
};

}  // namespace shuttle::cuda_backend
