// The options that matter across nodes, with the environment filled in.
#pragma once

#include <optional>
#include <string>

#include "bootstrap/bootstrap.hpp"
#include "shuttle/network.hpp"

namespace shuttle::runtime {

struct NetworkSettings {
  int ranks_per_node;  // 0: those of a host.
  bool rails;
  bool eager;
  bool host_staging;
  std::optional<int> service_level;

  /// Of what other ranks read, which is all but the service level.
  [[nodiscard]] bool valid() const {
    return ranks_per_node >= 0 && transport::are_flags(rails, eager, host_staging);
  }
};

/// These throw a Failure that names the option or the variable that is wrong.
NetworkSettings resolve(const NetworkOptions& options);
/// Empty for the nearest.
std::string nic_for(const NetworkOptions& options, int local_rank);

}  // namespace shuttle::runtime
