// Makes a kernel of a stage, as its row in the table says.
#pragma once

#include <array>
#include <cstddef>
#include <type_traits>

#include "backend/cuda/device/low_latency_mover.cuh"
#include "backend/cuda/device/prefetch.cuh"
#include "backend/cuda/device/tma_mover.cuh"
#include "backend/cuda/device/vector_mover.cuh"
#include "backend/cuda/kernel_table.hpp"

namespace shuttle::cuda_backend {

using protocol::AcrossNodes;
using protocol::OneNode;
using protocol::Unmasked;

template <typename Stage, protocol::Variant V, CopyPath kPath = CopyPath::kVector>
class KernelBody {
 public:
  using Context = Stage::template Context<V>;
  using Args = Stage::Args;
  static constexpr int kThreads = threads_of<Stage, V>(kPath);

  static constexpr std::size_t dynamic_shared_bytes() {
    return Stage::kMoves == stage::Moves::kThroughputRows ? sizeof(DynamicShared) : 0;
  }

  __device__ __forceinline__ static void run(const Context& context, const Args& args) {
    if constexpr (kPdl == Pdl::kAtEntry) protocol::pdl_wait();
    if constexpr (kPdl == Pdl::kInStage) prefetch_for(Stage{}, context, args);
    if constexpr (Stage::kMoves == stage::Moves::kThroughputRows) {
      move_throughput_rows(context, args);
    } else if constexpr (Stage::kMoves == stage::Moves::kLowLatencyRows) {
      __shared__ Scratch scratch;
      LowLatencyMover<kPieceBytes, kThreads> mover;
      Stage::run(Block<kThreads>{}, mover, context, args, scratch);
    } else if constexpr (std::is_empty_v<Scratch>) {
      Stage::run(Block<kThreads>{}, context, args);
    } else {
      __shared__ Scratch scratch;
      Stage::run(Block<kThreads>{}, context, args, scratch);
    }
  }

 private:
  using Mover =
      std::conditional_t<kPath == CopyPath::kTma, TmaMover<!V::kMaySpanNodes>, VectorMover>;
  using Scratch = Stage::template Scratch<V>;
  using WarpScratch = Stage::template WarpScratch<V>;
  template <typename T>
  using PerWarp = std::array<T, kThreads / kWarpSize>;
  static constexpr Pdl kPdl = kRow<Stage>.pdl;
  static constexpr int kPieceBytes = kRow<Stage>.piece_bytes;
  static constexpr bool kHasWarpScratch = !std::is_empty_v<WarpScratch>;

  /// With throughput rows. It is more than a kernel may declare.
  struct DynamicShared {
    PerWarp<typename Mover::Storage> storage;
    [[no_unique_address]] std::conditional_t<kHasWarpScratch, PerWarp<WarpScratch>, WarpScratch>
        of_warp;
    Scratch scratch;
  };

  __device__ __forceinline__ static void move_throughput_rows(const Context& context,
                                                              const Args& args) {
    static_assert(sizeof(DynamicShared) <= max_shared_bytes(kPath));
    // NOLINTNEXTLINE(modernize-avoid-c-arrays): dynamic shared memory has no other spelling.
    extern __shared__ __align__(128) std::byte dynamic_shared[];
    auto& shared = *reinterpret_cast<DynamicShared*>(dynamic_shared);
    Mover mover(shared.storage[Warp::index()]);
    if constexpr (kHasWarpScratch) {
      Stage::run(Block<kThreads>{}, mover, context, args, shared.scratch,
                 shared.of_warp[Warp::index()]);
    } else {
      Stage::run(Block<kThreads>{}, mover, context, args, shared.scratch);
    }
  }
};

/// Defines the entry point `name` for a stage, a variant and, with throughput rows, a CopyPath. It
/// is a macro because a template cannot be `extern "C"`, and so could not be found by name.
#define SHUTTLE_KERNEL(name, ...)                                                      \
  extern "C" __global__ void __launch_bounds__((KernelBody<__VA_ARGS__>::kThreads), 1) \
      name(const __grid_constant__ KernelBody<__VA_ARGS__>::Context context,           \
           const __grid_constant__ KernelBody<__VA_ARGS__>::Args args) {               \
    KernelBody<__VA_ARGS__>::run(context, args);                                       \
  }                                                                                    \
  template <>                                                                          \
  EntryPoint entry_point<__VA_ARGS__>() {                                              \
    return {reinterpret_cast<const void*>(name), #name,                                \
            KernelBody<__VA_ARGS__>::dynamic_shared_bytes()};                          \
  }

}  // namespace shuttle::cuda_backend
