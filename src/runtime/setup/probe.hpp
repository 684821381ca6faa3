// A communicator's start-up, run only to see what it chooses.
#pragma once

#include <string>

#include "bootstrap/bootstrap.hpp"
#include "protocol/base/topology.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::runtime {

struct Rehearsal {
  protocol::Geometry geometry;
  std::string port;   // As in the log, but this rank's. Empty on one node.
  std::string aside;  // Why a better port was passed over, if one was.
};

/// Collective. Connects as a communicator for both modes would, with the options in the
/// environment, and closes again. Throws the same StartupFailure on every rank.
Rehearsal rehearse(const transport::Rounds& rounds, Backend backend);

}  // namespace shuttle::runtime
