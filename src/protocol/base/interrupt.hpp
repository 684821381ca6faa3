// Lets a thread that waits on the host run a callback now and then, as Python must to run its
// signal handlers.
#pragma once

#include <functional>
#include <utility>

#include "protocol/base/platform.hpp"

namespace shuttle::protocol {

/// While one lives, the long waits of its thread call `callback`.
class Interruptible {
 public:
  explicit Interruptible(const std::function<void()>& callback)
      : before_(std::exchange(current_, &callback)) {}
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible() { current_ = before_; }

  static void poll() {
    if (current_ != nullptr) (*current_)();
  }

 private:
  static inline thread_local const std::function<void()>* current_ = nullptr;
  const std::function<void()>* before_;
};

/// A GPU's thread has no callback.
SHUTTLE_HD void poll_interrupt() {
#ifndef __CUDA_ARCH__
  Interruptible::poll();
#endif
}

}  // namespace shuttle::protocol
