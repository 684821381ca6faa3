// How a group that spans several nodes talks. On one node none of it has any effect.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace shuttle {

enum class Topology : std::uint8_t {
  kMesh,   // Every rank can reach every other.
  kRails,  // Only ranks with the same index in their nodes can.
};

enum class Network : std::uint8_t { kLibfabric, kNvshmem };

/// What is not given comes from the variable named beside it. All but `nic` and `service_level`
/// must be the same on every rank.
struct NetworkOptions {
  /// `SHUTTLE_RANKS_PER_NODE`. Default: the ranks of a host. Fewer split it into nodes that talk
  /// only through the network.
  std::optional<int> ranks_per_node{};
  std::optional<Topology> topology{};  // `SHUTTLE_TOPOLOGY`. Default: a mesh.
  /// `SHUTTLE_NETWORK`. Default: NVSHMEM on InfiniBand or RoCE, and otherwise libfabric.
  std::optional<Network> network{};
  /// `SHUTTLE_EAGER`. Low-latency packets carry flags in place of signals. Default: off.
  std::optional<bool> eager{};
  /// `SHUTTLE_NIC`. A name, or a comma-separated list of which the ranks of a node take one each.
  /// Default: the NIC nearest the GPU.
  std::optional<std::string> nic{};
  std::optional<int> service_level{};  // `SHUTTLE_SERVICE_LEVEL`, 0 to 15.
  /// `SHUTTLE_HOST_STAGING`. Rows pass through host memory even where there is an RDMA NIC.
  std::optional<bool> host_staging{};
};

}  // namespace shuttle
