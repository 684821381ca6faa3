// Tells a process from its forked children, such as a data loader's workers. They get a copy of
// every object, but no thread and no GPU context, and what they share with the parent is not
// theirs.
#pragma once

#include <pthread.h>

#include <atomic>

namespace shuttle::transport {

/// The process that made this.
class Process {
 public:
  /// It is quicker than comparing `getpid()`, which every call would have to do.
  [[nodiscard]] bool is_current() const { return forks_ == forks().load(); }

 private:
  /// Those that lie between the first process and the current one.
  static std::atomic<int>& forks() {
    static std::atomic<int> count = 0;
    [[maybe_unused]] static const int kRegistered =
        ::pthread_atfork(nullptr, nullptr, [] { ++count; });
    return count;
  }

  int forks_ = forks().load();
};

}  // namespace shuttle::transport
