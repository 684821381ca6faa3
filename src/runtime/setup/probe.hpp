// What `shuttle-ep doctor` asks: what the host has, and what a start-up chooses.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "backend/cuda/gpus.hpp"
#include "bootstrap/bootstrap.hpp"
#include "net/registry.hpp"
#include "protocol/base/topology.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::runtime {

/// What was looked for, or why it is missing, as "problem; remedy".
template <typename T>
using Found = std::variant<T, std::string>;

struct HostProbe {
  struct Library {
    const transport::PortProvider* provider;
    Found<transport::PortReport> report;
  };

  Found<std::vector<cuda_backend::Gpu>> gpus;
  std::vector<Library> ports;  // Indexed by `Network`.
};

/// Loads each port's library, but opens nothing.
HostProbe probe_host();

struct StartupProbe {
  protocol::RankTopology topology;
  std::string port;             // As in the log, but this rank's. Empty on one node.
  std::string fallback_reason;  // Why a better port was passed over, if one was.
  NodeLink link;
};

/// Collective. Connects as a communicator for both modes would, with the options in the
/// environment, and closes again. Throws the same StartupFailure on every rank.
StartupProbe probe_startup(const transport::Bootstrap& bootstrap, Backend backend);

}  // namespace shuttle::runtime
