// The options that matter across nodes, with the environment filled in.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "net/wire/wire.hpp"
#include "shuttle/network.hpp"

namespace shuttle::runtime {

enum class PortKind : std::uint8_t { kLibfabric, kNvshmem, kWire, kDefault };

struct NetworkSettings {
  int ranks_per_node;  // 0: those of a host.
  bool rails;
  PortKind port;
  bool eager;
  bool host_staging;
  std::optional<int> service_level;
  transport::WireSpec wire;

  /// Of what other ranks read, which is all but the last two.
  [[nodiscard]] bool valid() const {
    return ranks_per_node >= 0 && port <= PortKind::kDefault &&
           transport::are_flags(rails, eager, host_staging);
  }
};

/// These throw a Failure that names the option or the variable that is wrong.
NetworkSettings resolve(const NetworkOptions& options);
/// Empty for the nearest.
std::string nic_for(const NetworkOptions& options, int local_rank);

const char* name_of(PortKind port);

}  // namespace shuttle::runtime
