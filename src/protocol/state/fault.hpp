// Why a communicator stopped. A kernel records it in numbers; the host puts it into words.
#pragma once

#include <cstdint>

#include "protocol/state/call_header.hpp"

namespace shuttle::protocol {

/// What a rank waits for.
enum class Phase : std::uint8_t { kHeader, kRows, kCredit, kDone, kDelivery, kProxy };

enum class Cause : std::uint8_t {
  kTimeout,      // In `phase`, after `value` nanoseconds of waiting for `other_rank`.
  kBadId,        // `value`, at `token` and `slot`; there are `expected` experts.
  kNewId,        // `value`, at `token` and `slot` of a combine, was not dispatched.
  kMismatch,     // `field` is `value` on the culprit and `expected` on `other_rank`.
  kCapacity,     // The culprit holds `value` rows and needs `expected`.
  kRefused,      // The culprit's reason is text, kept apart from this record.
  kStaleHandle,  // The culprit's handle is not from a dispatch that it completed.
  kOutOfTurn,    // Graph replays put the culprit's sends and receives out of step.
  kEnded,        // The culprit's process or communicator ended before it had done its part.
  kAborted,      // The culprit's caller gave up.
  kCorrupt,      // The culprit sent an offset or a count that is out of range.
};

/// What the host has learned of a rank that is awaited.
enum class PeerState : std::uint8_t {
  kUnknown,
  kEnded,    // Its process or its communicator is gone.
  kSilent,   // Its host does not answer.
  kLate,     // It waits for nobody, or cannot be asked.
  kWaiting,  // It waits too, for no rank that is known to be at fault.
  kHeldUp,   // With masks: another rank has cost it time that is not its own.
};

struct Fault {
  Cause cause{};
  Phase phase{};
  Field field{};
  Operation operation{};
  PeerState peer_state{};
  std::int32_t culprit = 0;
  std::int32_t other_rank = 0;
  std::int32_t reporter = 0;
  std::int32_t token = 0;
  std::int32_t slot = 0;
  std::int64_t value = 0;
  std::int64_t expected = 0;

  /// For one that a peer sent. Callers act on these two; the rest is only printed.
  [[nodiscard]] SHUTTLE_HD bool valid(int ranks) const {
    return cause <= Cause::kCorrupt && culprit >= 0 && culprit < ranks;
  }
};

/// A wait that goes on, in one word so that the host never reads half of it.
struct WaitReport {
  std::uint32_t centiseconds;
  std::uint16_t position;  // Its low bits: enough to tell one wait from the next.
  Operation operation;
  Phase phase;
};

/// Who keeps an awaited rank from its part, which may be that rank itself.
struct Blame {
  constexpr Blame() = default;
  constexpr Blame(int rank, PeerState found, Phase awaited_in = {})
      : culprit(static_cast<std::int16_t>(rank)), peer_state(found), phase(awaited_in) {}

  std::int16_t culprit = 0;
  PeerState peer_state = PeerState::kUnknown;
  Phase phase{};             // In which the culprit is awaited.
  std::uint16_t hops = 0;    // The ranks that have passed this on.
  std::uint16_t ending = 0;  // If the culprit has ended: of how many ends the host then knew.

  [[nodiscard]] SHUTTLE_HD bool settled() const {
    return peer_state == PeerState::kSilent || peer_state == PeerState::kLate;
  }
};

}  // namespace shuttle::protocol
