// The host thread that watches a communicator's calls.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/service_thread.hpp"
#include "runtime/health/blame.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::runtime {

/// A thread that looks after the stages: it finds out whom they wait for, warns, writes dumps, and
/// tells the caller of a failure that holds a stream, or else ends the process. The caller's own
/// thread cannot: it may be anywhere, such as in a wait for that very stream.
class Watchdog {
 public:
  /// Collective. It must not outlive the context's HostStatus.
  Watchdog(const transport::Bootstrap& bootstrap, const protocol::GroupContext& context,
           const Options& options);

  /// Any thread may call these. The second does nothing unless the rank has failed, dumps are asked
  /// for, and this one has not been saved.
  [[nodiscard]] std::string dump() const;
  void save_failure();
  /// For a rank that closes. A graph may keep its heartbeat running.
  void note_closing();

 private:
  void watch(const std::stop_token& stop);
  void report_ended_if_aborted();
  void warn_of_waits();
  void warn_of_gate();
  void report_losses();
  void deliver_error();
  void save(const std::string& folder) const;
  [[noreturn]] void end_process(const Error& error, const std::string& why);

  protocol::GroupContext context_;
  std::optional<std::string> dump_folder_;
  decltype(Options::on_fault) on_fault_;
  decltype(Options::before_exit) before_exit_;
  Heartbeat heartbeat_;
  BlameTracker blame_tracker_;
  std::vector<BlameTracker::Clock::time_point> warned_;  // By peer, as is the next.
  BlameTracker::Clock::time_point gate_quiet_since_ = BlameTracker::Clock::now();
  std::vector<protocol::Mask> masks_;
  std::optional<BlameTracker::Clock::time_point> aborted_since_;
  std::future<void> delivery_;  // Of `on_fault_`.
  std::chrono::nanoseconds delivery_start_{};

  mutable std::mutex mutex_;  // For what follows.
  std::vector<BlameTracker::Wait> waits_;
  std::once_flag failure_saved_;
  transport::ServiceThread thread_;  // Last, so that it ends first.
};

}  // namespace shuttle::runtime
