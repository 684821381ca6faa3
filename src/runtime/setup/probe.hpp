// A communicator's start-up, run only to see what it chooses.
#pragma once

#include <string>

#include "bootstrap/bootstrap.hpp"
#include "protocol/base/topology.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::runtime {

struct StartupProbe {
  protocol::RankTopology topology;
  std::string port;             // As in the log, but this rank's. Empty on one node.
  std::string fallback_reason;  // Why a better port was passed over, if one was.
};

/// Collective. Connects as a communicator for both modes would, with the options in the
/// environment, and closes again. Throws the same StartupFailure on every rank.
StartupProbe probe_startup(const transport::Bootstrap& bootstrap, Backend backend);

}  // namespace shuttle::runtime
