// Shuttle's exception and its codes.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace shuttle {

enum class ErrorCode : std::uint8_t {
  kInvalidArgument,  // A rank refused its own call before it sent anything.
  kBadExpertId,      // An id was neither -1 nor an expert.
  kMismatch,         // Ranks made calls that do not belong together.
  kCapacity,         // A rank has more rows to receive than its tensor holds.
  kTimeout,          // A rank did not do its part before the deadline, or ended first.
  kSystem,           // Start-up, the operating system or CUDA failed.
  kAborted,          // A rank called `abort`, or was interrupted.
};

/// The one exception that Shuttle throws. `what()` gives the rank, the cause and the remedy.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, int culprit, const std::string& message)
      : std::runtime_error(message), code_(code), culprit_(culprit) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }
  /// The rank at fault, which need not be the one that throws.
  [[nodiscard]] int culprit() const noexcept { return culprit_; }

 private:
  ErrorCode code_;
  int culprit_;
};

}  // namespace shuttle
