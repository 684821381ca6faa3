// A communicator's start-up: its settings, its back end, its node's memory and its port.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "backend/executor.hpp"
#include "bootstrap/bootstrap.hpp"
#include "runtime/health/watchdog.hpp"
#include "runtime/setup/deferred_heap.hpp"
#include "runtime/setup/settings.hpp"

namespace shuttle::runtime {

struct Connection {
  Settings settings{};
  std::unique_ptr<backend::Executor> executor;  // It holds the memory and the port.
  protocol::GroupContext context{};
  NodeLink link = NodeLink::kHost;
  transport::Region heap;
  std::optional<DeferredHeap> deferred_heap;
  Watchdog* watchdog = nullptr;  // The executor holds it too.
  std::size_t reserved_bytes = 0;
  int max_blocks = 1;
  std::string port;             // In words. Empty on one node.
  std::string fallback_reason;  // Why a better port was passed over, if one was.
};

/// Collective. Throws the same StartupFailure on every rank.
Connection connect(const transport::Bootstrap& bootstrap, const Options& options);

}  // namespace shuttle::runtime
