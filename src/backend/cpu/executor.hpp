#pragma once

#include <memory>

#include "backend/executor.hpp"

namespace shuttle::cpu {

/// Runs each task to its end on the calling thread, with further threads if it gets more blocks.
std::unique_ptr<backend::Executor> make_executor();

}  // namespace shuttle::cpu
