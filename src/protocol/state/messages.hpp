// What ranks write to each other besides rows.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/base/atomics.hpp"
#include "protocol/state/call_header.hpp"
#include "protocol/state/fault.hpp"
#include "protocol/state/packed_header.hpp"

namespace shuttle::protocol {

/// The header with which a rank opens a throughput call. A plan's counts follow it: the tokens for
/// each of the routes' targets, and then those for each expert.
struct alignas(16) HeaderMessage {
  Signal posted;  // The epoch. Unused in an RDMA buffer, where a network signal says the same.
  CallHeader header;

  SHUTTLE_HD static constexpr int bytes(int counts) {
    return round_up(static_cast<int>(sizeof(HeaderMessage)) + 4 * counts, 16);
  }
  [[nodiscard]] SHUTTLE_HD std::int32_t* counts() {
    return reinterpret_cast<std::int32_t*>(this + 1);
  }
};

inline constexpr int kReasonWords = 48;  // Of a refusal's text.
using Reason = std::array<std::uint64_t, kReasonWords>;
using SharedReason = std::array<RelaxedWord, kReasonWords>;

struct alignas(16) AbortMessage {
  Signal raised;  // The position of the call that failed.
  Fault fault;
  SharedReason reason;  // If the cause is a refusal.
};

/// How far a rank had come when it last rejoined; see `sync/rejoin.hpp`.
struct alignas(16) RejoinPoint {
  Signal sent_and_rejoins;
  RelaxedWord refusals;
};

// `low_latency/staging_order.hpp` says why it takes four.
inline constexpr int kStagingBuffers = 4;

/// The last bytes of a flagged packet. If it holds the call's epoch, the packet has landed.
struct alignas(16) PacketFlag {
  std::uint64_t copy;
  Signal epoch;

  SHUTTLE_HD static PacketFlag of(std::uint64_t epoch) { return {epoch, {epoch}}; }
};

/// The header of a low-latency call, in a group that spans nodes.
struct alignas(64) NetHeader {
  PackedHeader packed_header;
  std::int32_t rows;  // In a dispatch: the entries in the source's list for this target.
  PacketFlag flag;
};

}  // namespace shuttle::protocol
