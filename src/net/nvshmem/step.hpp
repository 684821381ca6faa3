// NVSHMEM's collective steps wait for a lost peer without a deadline. This gives them one.
#pragma once

#include <chrono>
#include <functional>

#include "bootstrap/bootstrap.hpp"

namespace shuttle::transport::nvshmem {

/// Collective. Runs `work` on a thread that can be left behind. The ranks exchange their states
/// after each `interval`, so one's failure ends the others' wait, and no all-gather is left open
/// for long. If some still wait after `limit`, or after another has failed, it throws PortHung.
void run_step(const Bootstrap& bootstrap, const char* action, std::chrono::nanoseconds limit,
              std::function<void()> work,
              std::chrono::nanoseconds interval = std::chrono::seconds(10));

}  // namespace shuttle::transport::nvshmem
