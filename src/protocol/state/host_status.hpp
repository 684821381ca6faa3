// What the stages and their own host tell each other. All of it starts as zeros.
#pragma once

#include <cstdint>

#include "protocol/base/topology.hpp"
#include "protocol/state/flight_recorder.hpp"
#include "protocol/state/messages.hpp"

namespace shuttle::protocol {

enum class Mask : std::uint8_t { kNone, kByCaller, kEnded, kTimedOut, kOutOfStep };

/// A kernel runs on while its process is stopped, as by SIGSTOP. Its deadlines then wait for the
/// process to continue, but for no longer than this.
inline constexpr std::uint64_t kLongestStopNanos = 86'400'000'000'000;

/// The counter for which a gated combine has waited long. Each word is one of the structs.
struct GateReport {
  struct Awaited {
    std::int32_t counter;  // Plus 1. The word is 0 while there is no such wait.
    std::uint32_t value;
  };
  struct Terms {
    std::uint32_t target;
    std::int32_t blocks;  // The counters of one expert.
  };

  Signal awaited;
  RelaxedWord terms;
};

/// Host memory in which the stages report, and in which a long wait reads the watchdog's answers.
struct HostStatus {
  Signal planned;  // The number of the plan that `rows` and `counts` belong to.
  std::int64_t rows;
  PerExpert<std::int32_t> counts;
  Signal failed;
  Fault fault;
  Reason reason;
  Signal halted;  // A captured call has failed, and waits for the end of the process.
  Signal held;    // One more than the `launch` of an eager call that waits for `released`.
  FlightRecorder flight_recorder;
  PerRank<RelaxedWord> wait_reports;  // A WaitReport, renewed for as long as the peer is awaited.
  PerRank<RelaxedWord> masks;         // A Mask.
  RelaxedWord progress;  // Changes while a long call moves rows; see `sync/progress.hpp`.
  GateReport gate;

  // The host writes these.
  RelaxedWord aborted;
  RelaxedWord launches;  // How many the host has made so far.
  RelaxedWord released;  // The caller knows of the failure.
  /// The watchdog's clock, which stands still while the process is stopped. 0 without a watchdog.
  RelaxedWord running_ns;
  PerRank<RelaxedWord> blames;
  /// How long, on that clock, the peer has been awaited with no sign of progress.
  PerRank<RelaxedWord> stalled_ns;

  [[nodiscard]] bool failed_or_aborted() { return failed.reached(1) || aborted.read() != 0; }
};

}  // namespace shuttle::protocol
