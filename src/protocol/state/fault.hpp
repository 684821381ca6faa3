// Why a communicator stopped. A kernel records it in numbers; the host puts it into words.
#pragma once

#include <cstdint>

#include "protocol/state/call_header.hpp"

namespace shuttle::protocol {

/// What a rank waits for.
enum class Phase : std::uint8_t { kHeader, kRows, kCredit, kDone, kDelivery, kProxy, kGate };

enum class Cause : std::uint8_t {
  kTimeout,         // In `phase`, after `value` nanoseconds of waiting for `other_rank`.
  kBadId,           // `value`, at `token` and `slot`; there are `expected` experts.
  kNewId,           // `value`, at `token` and `slot` of a combine, was not dispatched.
  kTooManyExperts,  // A routing map gives `token` `value` experts, and it has `expected` slots.
  kMismatch,        // `field` is `value` on the culprit and `expected` on `other_rank`.
  kCapacity,        // The culprit holds `value` rows and needs `expected`.
  kRefused,         // The culprit's reason is text, kept apart from this record.
  kStaleHandle,     // The culprit's handle is not from a dispatch that it completed.
  kOutOfOrder,      // Graph replays ran the culprit's sends and receives in a wrong order.
  kEnded,           // The culprit's process or communicator ended before it had done its part.
  kAborted,         // The culprit's caller gave up.
  kCorrupt,         // The culprit sent an offset or a count that is out of range.
};

/// What the host has learned about a rank that a stage waits for.
enum class PeerState : std::uint8_t {
  kUnknown,
  kEnded,    // Its process or its communicator is gone.
  kSilent,   // Its host does not answer.
  kLate,     // It waits for nobody, or cannot be asked.
  kWaiting,  // It waits too, for no rank that is known to be at fault.
  kHeldUp,   // With masks: it is late only because it had to wait for another rank.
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

  /// Checks a fault that a peer sent. Callers act on these two fields; the rest is only printed.
  [[nodiscard]] SHUTTLE_HD bool valid(int ranks) const {
    return cause <= Cause::kCorrupt && culprit >= 0 && culprit < ranks;
  }
};

/// A long wait, as a stage reports it to its host. It is one word, so that the host never reads
/// half of it.
struct WaitReport {
  std::uint32_t centiseconds;
  std::uint16_t position;  // The low bits of the call's: enough to tell one wait from the next.
  Operation operation;
  Phase phase;
};

/// The host's answer to a WaitReport: the rank that holds up the awaited one, which may be the
/// awaited rank itself.
struct Blame {
  constexpr Blame() = default;
  constexpr Blame(int rank, PeerState found, Phase awaited_in = {})
      : culprit(static_cast<std::int16_t>(rank)), peer_state(found), phase(awaited_in) {}

  std::int16_t culprit = 0;
  PeerState peer_state = PeerState::kUnknown;
  Phase phase{};           // In which the culprit is awaited.
  std::uint16_t hops = 0;  // The ranks that have passed this on.
  // If the culprit has ended: how many ranks the host knew to have ended when it learned that.
  std::uint16_t ending = 0;

  [[nodiscard]] SHUTTLE_HD bool settled() const {
    return peer_state == PeerState::kSilent || peer_state == PeerState::kLate;
  }
};

}  // namespace shuttle::protocol
