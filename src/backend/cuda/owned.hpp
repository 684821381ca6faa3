// CUDA objects that release themselves.
#pragma once

#include <memory>

#include "common/process.hpp"
#include "memory/cuda_driver.hpp"

namespace shuttle::cuda_backend {

/// Owns `object`, which `release` gives back. A forked child has no context, and releases nothing.
template <typename T>
std::shared_ptr<T> own(const transport::Device& device, T* object, auto release) {
  return {object, [device, release, maker = transport::Process()](T* owned) {
            if (!maker.is_current()) return;
            const transport::Device::Cleanup cleanup(device);
            release(owned);
          }};
}

}  // namespace shuttle::cuda_backend
