// How a schedule fails.
#pragma once

#include <string>

#include "common/failure.hpp"

namespace shuttle::test::schedule {

/// Prints the seed and the `reason`, and ends the process.
[[noreturn]] void fail(const std::string& reason);

}  // namespace shuttle::test::schedule
