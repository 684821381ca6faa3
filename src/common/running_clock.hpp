#pragma once

#include <algorithm>
#include <chrono>

namespace shuttle::transport {

/// Measures a wait that polls, without the time in which its process was stopped. Such a stop shows
/// as a long gap between two readings.
class RunningClock {
 public:
  /// Since this was made.
  std::chrono::nanoseconds elapsed() {
    constexpr std::chrono::milliseconds kLongestGap{250};
    const auto now = std::chrono::steady_clock::now();
    elapsed_ += std::min<std::chrono::nanoseconds>(now - last_, kLongestGap);
    last_ = now;
    return elapsed_;
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  std::chrono::nanoseconds elapsed_{};
};

}  // namespace shuttle::transport
