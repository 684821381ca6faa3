// The shape that all kernels which move rows share.
#pragma once

#include <array>
#include <cstddef>
#include <type_traits>

#include "backend/cuda/device/tma_mover.cuh"
#include "backend/cuda/device/vector_mover.cuh"
#include "backend/cuda/kernels.hpp"
#include "protocol/throughput/transfer.hpp"

namespace shuttle::cuda_backend {

template <typename Mover>
inline constexpr int kMovingThreads = Mover::kWarps * kWarpSize;

/// A block's shared memory: each warp's buffer, and the stage's lists.
template <typename Mover, typename Lists>
struct MovingBlock {
  std::array<typename Mover::Storage, Mover::kWarps> storage;
  Lists lists;

  __device__ static MovingBlock& get() {
    // NOLINTNEXTLINE(modernize-avoid-c-arrays): dynamic shared memory has no other spelling.
    extern __shared__ __align__(128) std::byte dynamic_shared[];
    return *reinterpret_cast<MovingBlock*>(dynamic_shared);
  }
};

/// The lists of a stage that moves rows between ranks.
template <typename Mover, typename Scratch>
struct TransferLists {
  std::array<Scratch, Mover::kWarps> of_warp;
  protocol::throughput::Peers peers;
};

template <typename Mover, typename Lists>
Kernel moving_kernel(const void* entry, const char* name) {
  constexpr CopyPath kPath = std::is_same_v<Mover, TmaMover> ? CopyPath::kTma : CopyPath::kVector;
  static_assert(sizeof(MovingBlock<Mover, Lists>) <= max_shared_bytes(kPath));
  return {entry, name, kMovingThreads<Mover>, sizeof(MovingBlock<Mover, Lists>)};
}

}  // namespace shuttle::cuda_backend
