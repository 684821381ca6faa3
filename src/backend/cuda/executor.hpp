#pragma once

#include <memory>

#include "backend/executor.hpp"

namespace shuttle::cuda_backend {

/// Whether there is a driver and a GPU. Creates no context.
bool available();

/// On the current device. A lower `priority` goes first.
CUstream_st* create_stream(int priority);

/// Runs tasks as kernels on the current device, on `stream` or, if that is null, on one of its own.
std::unique_ptr<backend::Executor> make_executor(CUstream_st* stream, bool force_vectors);

}  // namespace shuttle::cuda_backend
