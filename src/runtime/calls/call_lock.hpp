#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "runtime/health/messages.hpp"
#include "shuttle/error.hpp"

namespace shuttle::runtime {

/// Lets one call at a time use a communicator. A call that waits runs `Options::interrupted`, and
/// so Python's signal handlers: a call from there would wait for its own thread, with no deadline.
class CallLock {
 public:
  explicit CallLock(int rank) : rank_(rank) {}

  void lock() {
    // Only this thread can have stored its own id, so no ordering is needed.
    if (owner_.load(std::memory_order_relaxed) == std::this_thread::get_id()) {
      throw Error(ErrorCode::kInvalidArgument, rank_,
                  message(rank_, "signal handler",
                          "the call that it interrupted is still waiting; call only abort or dump "
                          "from here, and leave the rest until that call has returned"));
    }
    mutex_.lock();
    owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  }
  bool try_lock() {
    if (owner_.load(std::memory_order_relaxed) == std::this_thread::get_id() || !mutex_.try_lock())
      return false;
    owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    return true;
  }
  void unlock() {
    owner_.store({}, std::memory_order_relaxed);
    mutex_.unlock();
  }

 private:
  int rank_;
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
};

}  // namespace shuttle::runtime
