// Chooses where the memory lies that a node's ranks share: on their devices, or else on the host.
#pragma once

#include <cstddef>
#include <string>

#include "memory/peer_mapping.hpp"

namespace shuttle::runtime {

struct NodeMemory {
  transport::PeerMapping mapping;
  std::string obstacle;  // Why it is in `host` memory, with no heaps. Empty if it is not.
};

/// Collective, and all nodes choose alike. It tries the devices if `peer_access` allows it, since
/// only an import shows whether a cgroup hides a peer's GPU. On the host a segment has
/// `host_segment_bytes`. Throws the same StartupFailure on every rank.
NodeMemory share_node_memory(const transport::Bootstrap& bootstrap, transport::MemorySystem& device,
                             transport::MemorySystem& host, transport::PeerMappingRequest request,
                             std::size_t host_segment_bytes, bool peer_access);

}  // namespace shuttle::runtime
