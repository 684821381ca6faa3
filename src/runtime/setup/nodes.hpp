// Finds the group's nodes. Both calls are collective, and throw the same StartupFailure on all
// ranks.
#pragma once

#include "bootstrap/bootstrap.hpp"

namespace shuttle::runtime {

/// `wanted` is the same on every rank, and 0 for the ranks of a host. If every rank has `fabric`
/// handles, all hosts count as one.
int find_ranks_per_node(const transport::Bootstrap& bootstrap, int wanted, bool fabric);

/// As a communicator with default options would.
int find_ranks_per_node(const transport::Bootstrap& bootstrap);

}  // namespace shuttle::runtime
