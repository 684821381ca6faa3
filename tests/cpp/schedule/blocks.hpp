// Runs hosts and their blocks as fibers under a scheduler, and so gives the hooks their meaning.
#pragma once

#include <functional>

#include "schedule/scheduler.hpp"

namespace shuttle::test::schedule {

/// Runs `host(rank)` for every rank.
void run_hosts(Scheduler& scheduler, int ranks, const std::function<void(int)>& host);

/// A barrier for the hosts.
void barrier();

}  // namespace shuttle::test::schedule
