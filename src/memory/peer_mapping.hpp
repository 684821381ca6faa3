// Lets each block of consecutive ranks, such as a node, map each other's memory.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "bootstrap/bootstrap.hpp"
#include "memory/memory.hpp"

namespace shuttle::transport {

struct PeerMappingRequest {
  std::size_t segment_bytes;  // The same on every rank. With 0, only heaps are made.
  std::size_t cleared_bytes;  // At the segment's start.
  std::size_t heap_bytes;     // May be 0, and may differ between ranks.
  bool allow_fabric;
  std::chrono::nanoseconds timeout;
  int together;  // The ranks in each block.
};

struct PeerMapping {
  std::vector<Region> segments;  // By index in the block.
  std::vector<Region> heaps;
  std::uint64_t identity = 0;  // Random, and the same on every rank.
  int ranks_on_same_sms = 0;   // Of the whole group, this one included.
};

/// A rank's device cannot reach a peer's memory, and nothing else went wrong.
class NoPeerAccess : public StartupFailure {
 public:
  using StartupFailure::StartupFailure;
};

/// Collective. Throws the same StartupFailure on every rank.
PeerMapping connect(const Bootstrap& bootstrap, MemorySystem& memory,
                    const PeerMappingRequest& request);

}  // namespace shuttle::transport
