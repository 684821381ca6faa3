// The table of kernels: for each stage, how it is launched and which variants it has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>

#include "protocol/stages.hpp"

namespace shuttle::cuda_backend {

namespace stage = protocol::stage;

/// How rows move. A stage that moves throughput rows has a kernel for each; the others have one.
enum class CopyPath : std::uint8_t { kTma, kVector };

/// Programmatic dependent launch, from sm_90 on: the kernel waits by itself for the one before it,
/// which shortens the gap between the two.
enum class Pdl : std::uint8_t {
  kNo,
  kAtEntry,  // It waits before its stage runs, and lets no later kernel start until it has ended.
  kInStage,  // The stage calls `pdl_wait` and `pdl_launch_dependents`, and so may share an SM.
};

/// Every stage has a kernel for OneNode and one for AcrossNodes. It has another
/// for each format that it `specialises`. Its shared memory is the stage's scratch, and its
/// movers'.
template <typename Stage>
struct Row {
  int threads = 0;  // With throughput rows, `threads_of` decides.
  Pdl pdl = Pdl::kNo;
  int piece_bytes = 0;  // With low-latency rows, the most that a warp holds in registers.
};

inline constexpr int kLowLatencyThreads = protocol::low_latency::kMaxWarps * 32;

/// These last a few microseconds, of which one would go to the gap between kernels. So from sm_90
/// on each is launched while the one before it still runs.
template <typename Stage>
constexpr Row<Stage> low_latency_row(int piece_bytes) {
  return {.threads = kLowLatencyThreads, .pdl = Pdl::kInStage, .piece_bytes = piece_bytes};
}

inline constexpr std::tuple kKernelTable{
    Row<stage::Layout>{.threads = 512, .pdl = Pdl::kAtEntry},  // One for each token.
    Row<stage::ListExperts>{.threads = 1024, .pdl = Pdl::kAtEntry},
    Row<stage::SpreadWeights>{.threads = 1024, .pdl = Pdl::kAtEntry},
    Row<stage::Balance>{.threads = 512, .pdl = Pdl::kAtEntry},
    Row<stage::Assign>{.threads = 1024, .pdl = Pdl::kAtEntry},
    // More threads would leave too few registers for a header.
    Row<stage::Plan>{.threads = 512, .pdl = Pdl::kAtEntry},
    Row<stage::Dispatch>{.pdl = Pdl::kAtEntry},
    Row<stage::Deliver>{.threads = 1024, .pdl = Pdl::kAtEntry},  // Unpacking is bound by latency.
    Row<stage::Combine>{.pdl = Pdl::kAtEntry},
    Row<stage::CombineTerms>{.pdl = Pdl::kAtEntry},
    low_latency_row<stage::Membership>(0),
    low_latency_row<stage::DispatchSend>(protocol::low_latency::kMaxPieceBytes),
    low_latency_row<stage::DispatchReceive>(protocol::low_latency::kCopyPieceBytes),
    low_latency_row<stage::GatedSend>(protocol::low_latency::kCopyPieceBytes),
    low_latency_row<stage::CombineSend>(protocol::low_latency::kCopyPieceBytes),
    low_latency_row<stage::CombineReceive>(protocol::low_latency::kMaxPieceBytes),
    Row<stage::Refuse>{.threads = 32},
    Row<stage::ConnectCheck>{.threads = 32},
    Row<stage::Masks>{.threads = 32},
};

template <typename Stage>
inline constexpr Row<Stage> kRow = std::get<Row<Stage>>(kKernelTable);

/// With throughput rows a block has as many warps as its shared memory has room for. Their scratch
/// is larger across nodes.
template <typename Stage, protocol::Variant V>
constexpr int threads_of(CopyPath path) {
  if (Stage::kMoves != stage::Moves::kThroughputRows) return kRow<Stage>.threads;
  if (path == CopyPath::kTma) return 32 * (V::kMaySpanNodes ? 11 : 12);
  return 32 * (V::kMaySpanNodes ? 16 : 20);
}

/// What a block may have on sm_90, and on the smallest GPU that takes the vector path.
constexpr std::size_t max_shared_bytes(CopyPath path) {
  return std::size_t{path == CopyPath::kTma ? 227U : 99U} << 10U;
}

struct EntryPoint {
  const void* address;
  const char* name;
  std::size_t shared_bytes;  // Dynamic.
};

/// Each SHUTTLE_KERNEL defines one, so a kernel that the table calls for and no file has fails to
/// link. Those for AcrossNodes are in an image of their own, and are found there by name.
template <typename Stage, protocol::Variant V, CopyPath kPath = CopyPath::kVector>
EntryPoint entry_point();

}  // namespace shuttle::cuda_backend
