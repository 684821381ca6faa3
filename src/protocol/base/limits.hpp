// The sizes of the protocol's tables, rings and pieces. A test may name a header with smaller ones,
// so code that sizes or indexes the protocol's memory uses these, and not the public constants.
#pragma once

#include <cstdint>

#include "shuttle/types.hpp"

#ifdef SHUTTLE_TEST_LIMITS
#include SHUTTLE_TEST_LIMITS
#else
namespace shuttle::protocol {

inline constexpr int kMaxRanks = shuttle::kMaxRanks;
inline constexpr int kMaxRanksPerNode = shuttle::kMaxRanksPerNode;
inline constexpr int kMaxNodes = shuttle::kMaxNodes;
inline constexpr int kMaxExperts = shuttle::kMaxExperts;

inline constexpr int kMaxSlots = 1024;         // Of one ring in the window.
inline constexpr int kMaxChunks = 1024;        // Of all of a rank's RDMA rings, in one direction.
inline constexpr int kGatherListBytes = 4096;  // For one chunk of a combine.

/// The most that a mover holds at once. Twelve warps' worth fits an SM's shared memory.
inline constexpr int kPieceBytes = 14 * 1024;
inline constexpr int kMinChunkBytes = 32 << 10;  // It holds the largest slot.
inline constexpr int kProxyFifoDepth = 1 << 14;

/// Polls between two checks of the deadline, on the CPU. Few, since a busy host polls slowly.
inline constexpr std::uint32_t kHostPollsPerCheck = 16;

}  // namespace shuttle::protocol
#endif
