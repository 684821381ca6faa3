// Orders a communicator's tasks with each other and with the caller's work.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "memory/cuda_driver.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::cuda_backend {

/// A new stream of the highest priority.
std::shared_ptr<CUstream_st> make_stream(const transport::Device& device);

/// Whether the stream's work has ended. Throws if the device has failed.
bool is_idle(CUstream stream);

/// Tasks run in the order of their launch, as if all were on the communication stream. The device
/// must be current in every method.
///
/// A task that both follows the caller's stream and is waited for by it overlaps with nothing. If
/// the communication stream is idle, running the task on the caller's stream keeps the same order
/// and saves two hops between streams, which cost as much as a small call's kernels.
class StreamOrder {
 public:
  struct Choice {
    CUstream stream;
    bool captured;
  };

  /// Makes a communication stream if `given` is null.
  StreamOrder(const transport::Device& device, CUstream given);

  [[nodiscard]] CUstream stream() const { return stream_.get(); }
  void share() { shared_ = true; }
  [[nodiscard]] bool is_capturing(CUstream stream) const;

  /// The stream to launch a task on, made to wait for all that the task must follow. `capturing`
  /// is of `launch.stream`, if that is known.
  Choice begin(const Launch& launch, std::optional<bool> capturing);
  /// Makes all that must follow the task wait for the kernels now on `chosen`.
  void end(const Launch& launch, CUstream chosen);

  [[nodiscard]] bool idle() const;
  void synchronize() const;
  /// The same, but it ignores errors.
  void drain() const noexcept;

 private:
  bool stream_is_idle();
  /// Makes `follower` wait for the work now queued on `leader`.
  void chain(CUstream leader, CUstream follower) const;

  const transport::Driver& driver_ = transport::driver();
  std::shared_ptr<CUstream_st> stream_;
  std::atomic<bool> shared_ = false;  // Whether others may queue work on it.
  bool used_ = true;  // Whether a task has been queued on it since it was last seen idle.
  std::shared_ptr<CUevent_st> chain_event_;
  // The end of the last task that ran on a caller's stream, and that stream until another waits.
  // The event is recorded at once, as the stream may later have other work, or be destroyed.
  std::shared_ptr<CUevent_st> last_inline_end_;
  std::optional<CUstream> last_inline_stream_;
};

}  // namespace shuttle::cuda_backend
