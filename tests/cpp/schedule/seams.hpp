// What protocol/base/platform.hpp includes in the scheduler's build.
#pragma once

#include "schedule/hooks.hpp"
#include "schedule/mover.hpp"

namespace shuttle {
namespace hooks = test::schedule;  // NOLINT(misc-unused-alias-decls): the protocol uses it.
}  // namespace shuttle
