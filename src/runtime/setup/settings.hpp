// A communicator's options, with the environment and the defaults filled in.
#pragma once

#include <chrono>
#include <cstddef>
#include <vector>

#include "protocol/base/topology.hpp"
#include "runtime/setup/network_settings.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::runtime {

inline constexpr int kDefaultPort = -1;

struct Settings {
  Backend backend;
  std::size_t heap_bytes;
  std::size_t window_bytes;       // 0 until `settle`, unless it was given.
  std::size_t host_window_bytes;  // In its place without peer access. Only `settle` sets it.
  std::size_t staging_bytes;
  std::chrono::nanoseconds timeout;
  std::chrono::nanoseconds warning;
  bool masks;
  bool defer_heap;
  bool peer_access;
  bool allow_mnnvl;
  bool exit_on_graph_fault;
  bool async_errors;
  bool force_vectors;
  bool in_turn;  // Ranks that share a GPU never run at the same time.
  NetworkSettings network;
  int port;  // Its index in `port_providers()`, or kDefaultPort.

  /// Of what ranks must agree on. Nothing else is taken from the all-gather.
  [[nodiscard]] bool valid() const;
};

/// Throws a Failure that names the option or the variable that is wrong.
Settings resolve(const Options& options);

/// This rank's settings, given those of all. Throws a StartupFailure if they do not go together.
Settings settle(Settings own, std::vector<Settings> all, const protocol::RankTopology& topology);

void expect_same_network(const std::vector<NetworkSettings>& all);

/// For a group that may be there only to decode.
std::size_t default_window_bytes(const protocol::RankTopology& topology, bool decodes);

Backend backend_from_environment();
/// Whether a rank with these options lets its node span hosts.
bool allows_mnnvl(const Options& options);
std::size_t heap_bytes_from_environment();
double timeout_from_environment(bool masks);

}  // namespace shuttle::runtime
