#pragma once

#include <functional>
#include <thread>

namespace shuttle::transport {

/// A thread that serves a communicator until it is destroyed, or until the process exits. A graph
/// or a careless caller can keep one to the end, and it must not run on while CUDA or a carrier's
/// library is torn down.
class ServiceThread {
 public:
  explicit ServiceThread(std::function<void(const std::stop_token&)> serve);
  ServiceThread(const ServiceThread&) = delete;
  ServiceThread& operator=(const ServiceThread&) = delete;
  ~ServiceThread();

 private:
  std::jthread thread_;
};

}  // namespace shuttle::transport
