// Takes the place of the values in protocol/base/limits.hpp.
#pragma once

#include <cstdint>

namespace shuttle::protocol {

// Small limits make a rank's memory quick to clear.
inline constexpr int kMaxRanks = 8;
inline constexpr int kMaxRanksPerNode = 4;
inline constexpr int kMaxNodes = 4;
inline constexpr int kMaxExperts = 16;
inline constexpr int kMaxSlots = 16;
inline constexpr int kMaxChunks = 16;
inline constexpr int kGatherListBytes = 128;

// With these, a few short rows have several pieces, and wrap the RDMA rings and the proxy's FIFO.
inline constexpr int kPieceBytes = 256;
inline constexpr int kMinChunkBytes = 512;
inline constexpr int kProxyFifoDepth = 16;

// Here a block polls only when it has a reason to.
inline constexpr std::uint32_t kHostPollsPerCheck = 2;

}  // namespace shuttle::protocol
