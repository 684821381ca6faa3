#include "common/service_thread.hpp"

#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>

namespace shuttle::transport {
namespace {

struct Running {
  std::mutex mutex;
  std::map<std::jthread*, pid_t> threads;

  static Running& get() {
    static auto* const kRunning = new Running;  // It is never freed: a service may end at any time.
    return *kRunning;
  }

  /// A forked child has none of its parent's threads.
  void stop_all() {
    const std::scoped_lock lock(mutex);
    std::erase_if(threads, [](const auto& entry) { return entry.second != ::getpid(); });
    for (const auto& [thread, process] : threads) thread->request_stop();
    for (const auto& [thread, process] : threads) thread->join();
    threads.clear();
  }
};

}  // namespace

ServiceThread::ServiceThread(std::function<void(const std::stop_token&)> serve)
    : thread_(std::move(serve)) {
  const std::scoped_lock lock(Running::get().mutex);
  Running::get().threads[&thread_] = ::getpid();
  // Once for each: handlers run last to first, and a library may have added its own since.
  std::ignore = std::atexit([] { Running::get().stop_all(); });
}

ServiceThread::~ServiceThread() {
  const std::scoped_lock lock(Running::get().mutex);
  Running::get().threads.erase(&thread_);
}

}  // namespace shuttle::transport
