// Finds the group's nodes. Both calls are collective, and throw the same StartupFailure on all
// ranks.
#pragma once

#include <functional>
#include <optional>

#include "bootstrap/bootstrap.hpp"
#include "common/host_id.hpp"
#include "memory/clique.hpp"

namespace shuttle::runtime {

struct Nodes {
  int size = 1;
  bool span_hosts = false;  // Each then lies in one clique, and shares memory by fabric handles.
};

/// `wanted` is the nodes' size, and the same on every rank. With 0 they are as large as the cliques
/// allow, or else the hosts. Only a group of several hosts asks for this rank's `clique`.
Nodes find_nodes(const transport::Bootstrap& bootstrap, int wanted,
                 const std::function<std::optional<transport::Clique>()>& clique,
                 const transport::HostId& host = transport::HostId::here());

/// As a communicator with default options would.
int find_ranks_per_node(const transport::Bootstrap& bootstrap);

}  // namespace shuttle::runtime
