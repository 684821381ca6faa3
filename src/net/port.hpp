// A rank's end of the network: its registered memory, and the means to write to its peers'.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/bootstrap.hpp"
#include "memory/gpu_interface.hpp"
#include "protocol/base/topology.hpp"
#include "protocol/state/net_command.hpp"

namespace shuttle::transport {

struct PortRequest {
  protocol::RankTopology topology;
  bool all_pairs;  // Whether it puts to every rank of the other nodes, or only along its rail.
  std::size_t rdma_bytes;
  int signals;
  bool in_order;  // Each packet's bytes must land in order; a port that cannot promise it refuses.
  bool host_staging;
  bool allow_fabric;
  std::string nic;  // Empty for the nearest.
  std::optional<int> service_level;
  std::chrono::nanoseconds timeout;
  std::shared_ptr<GpuInterface> gpu;  // Null on the CPU.
  bool masks = false;
  bool needs_deadlines = false;  // A port that could wait without one then fails to open.

  /// The ranks that this one may connect to, in staggered order.
  [[nodiscard]] std::vector<int> peers() const {
    std::vector<int> found;
    for (int step = 0; step < topology.ranks; ++step) {
      const int peer = topology.staggered(step);
      if (topology.same_node(peer)) continue;
      if (all_pairs || topology.local_rank_of(peer) == topology.local_rank()) found.push_back(peer);
    }
    return found;
  }
};

/// A port's start never ended. It may have left a kernel running, which would hang any other port.
class PortHung : public StartupFailure {
  using StartupFailure::StartupFailure;
};

/// Opening one is collective, and throws the same StartupFailure on every rank. Closing one is not.
struct Port {
  // Of each local peer, by its local rank. They start as zeros, and are aligned to a packet.
  std::vector<std::byte*> rdma_buffers;
  std::vector<protocol::Signal*> signals;

  protocol::PortView view;

  std::size_t bytes = 0;        // That it holds on this rank.
  std::string description;      // Such as "libfabric (tcp on eth0), staged through host memory".
  std::shared_ptr<void> owner;  // Keeps all this open.
};

/// What a port's library offers on this host, for `shuttle-ep doctor`.
struct PortReport {
  struct Offer {
    std::string provider;  // The library's own name for a way to use a NIC.
    std::string nic;
    bool rdma;
    bool gpu_memory;
  };

  std::string version;                       // Numbers with dots between them.
  std::optional<std::vector<Offer>> offers;  // Nothing if the library has no such list.
};

/// How long start-up waits for a peer's connect check.
inline std::chrono::nanoseconds connect_timeout(std::chrono::nanoseconds timeout) {
  return std::clamp<std::chrono::nanoseconds>(timeout, std::chrono::seconds(3),
                                              std::chrono::seconds(20));
}

/// How long a rank that ends waits for a peer to take its last puts.
inline std::chrono::nanoseconds linger_for(std::chrono::nanoseconds timeout) {
  return std::clamp<std::chrono::nanoseconds>(timeout, std::chrono::seconds(1),
                                              std::chrono::seconds(10));
}

inline Failure no_route(const protocol::RankTopology& topology, int peer, const std::string& reason,
                        const std::string& remedy) {
  const bool crosses_rails = topology.local_rank_of(peer) != topology.local_rank();
  return {concat("there is no route to rank ", peer, ": ", reason),
          crosses_rails
              ? "if only GPUs of the same index are connected, set SHUTTLE_TOPOLOGY=rails; else " +
                    remedy
              : remedy};
}

}  // namespace shuttle::transport
