#pragma once

#include <functional>
#include <thread>

namespace shuttle::transport {

/// A thread that serves a communicator until it is destroyed, or until the process exits. A graph
/// or a careless caller can keep one to the end, and it must not run on while CUDA or a carrier's
/// library is torn down.
class Service {
 public:
  explicit Service(std::function<void(const std::stop_token&)> serve);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service();

 private:
  std::jthread thread_;
};

}  // namespace shuttle::transport
