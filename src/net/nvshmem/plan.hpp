// What a group needs of NVSHMEM, and whether its ranks could have it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "net/port.hpp"

namespace shuttle::transport::nvshmem {

/// NVSHMEM connects every pair of its PEs. So on rails each rail runs an NVSHMEM of its own, whose
/// PEs are the nodes; on a mesh the PEs are the ranks.
struct Plan {
  std::uint64_t group;  // A digest of the ranks' processes and GPUs, in order.
  int ranks;
  int ranks_per_pe;
  int pe;
  int ordinal;
  bool one_host;
  bool shared_gpu;      // Whether any two ranks have the same.
  bool fabric;          // Whether memory is shared by fabric handles.
  std::size_t granule;  // Symmetric memory comes in multiples of this.

  bool rdma;
  std::string nic;  // Empty if there is none, or if the user's variables choose it.
  std::optional<int> service_level;
  bool in_order;
  bool ipv6_gids;   // Whether some rank's RoCE NIC has only IPv6 addresses.
  bool ipv6_hosts;  // Whether some rank's host has only those.

  [[nodiscard]] int pes() const { return ranks / ranks_per_pe; }
};

/// Collective. NVSHMEM answers many mistakes by ending the process, or by waiting for ever, so this
/// looks for them first, and throws the same StartupFailure on every rank.
Plan make_plan(const Bootstrap& bootstrap, const PortRequest& request);

}  // namespace shuttle::transport::nvshmem
