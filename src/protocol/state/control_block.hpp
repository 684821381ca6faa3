// The signals and the state at the start of a rank's segment. All of it starts as zeros.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/base/topology.hpp"
#include "protocol/state/flight_recorder.hpp"
#include "protocol/state/messages.hpp"
#include "protocol/state/rdma_layout.hpp"

namespace shuttle::protocol {

inline constexpr int kWindowSlots = kMaxRanksPerNode * kMaxSlots;
// Two for eager low-latency calls, and two for captured ones.
inline constexpr int kPendingSlots = 4;

struct alignas(128) HeaderSlot {
  HeaderMessage header_message;
  std::array<std::int32_t, kMaxRanksPerNode + kMaxExperts> counts;
};

/// The headers and counts of one node's ranks, for the low-latency call in one staging buffer. The
/// headers' addresses do not depend on the call's shape, so ranks that disagree about the shape
/// still find each other's headers, and see the difference.
struct alignas(128) NodeHeaders {
  PerLocalRank<PackedHeader> packed_headers;
  /// Dispatch only. [source][local experts + 1]: a source's rows for each expert, and their sum.
  std::array<std::int32_t, kMaxExperts + 2 * kMaxRanksPerNode> counts;
};

/// Written by local peers, each to its own entries, and polled by this rank alone. In a group that
/// spans nodes, the calls' headers are in the RDMA buffers instead.
struct PeerSignals {
  // By the epoch's parity. Two slots are enough: a rank posts epoch n + 2 only after it has every
  // header of n + 1, and those were posted by ranks that had finished with n.
  std::array<PerLocalRank<HeaderSlot>, 2> header_slots;
  PerLocalRank<Signal> done;  // The last epoch in which the peer finished with this rank's memory.
  PerLocalRank<Signal> refused;  // The `refusal_mark` of the peer's last refused call.
  // Set with any abort message, so that a waiting rank polls one word and not all of them.
  Signal any_abort;
  PerLocalRank<AbortMessage> abort_messages;
  std::array<Signal, kWindowSlots> filled;  // Slots of the rings in this window.
  std::array<Signal, kWindowSlots> freed;   // Credits for this rank's rings in its peers' windows.

  alignas(128)
      PerLocalRank<Signal> sent;  // The epoch of the last low-latency call that the peer sent.
  std::array<NodeHeaders, kStagingBuffers> node_headers;
  PerLocalRank<RejoinPoint> rejoin_points;
};

/// What a low-latency call holds from its send to its receive.
struct PendingSlot {
  enum Status : std::uint8_t { kReceived, kOpen, kLost };

  std::uint64_t epoch;
  Counter<std::uint32_t> status;
};

/// The chunks and credits that have passed between two rail peers in all calls so far, indexed by
/// the Side of the chunks.
struct RdmaRingState {
  std::array<std::uint64_t, 2> chunks;
  std::array<std::uint64_t, 2> credits;
};

struct alignas(128) NetworkState {
  Counter<std::uint64_t> commands;  // Handed to the proxy.
  alignas(128) Counter<std::uint64_t> bytes;
  // A copy of the FIFO's `taken` in the rank's own memory. It may lag, and even step back.
  alignas(128) Signal taken;
  Counter<std::uint32_t> asking;  // Whether a thread is refreshing `taken`.
  Counter<std::uint32_t> stuck;
  PerRank<std::uint64_t> refused;  // The mark of the last refusal that went to the peer.
  PerNode<RdmaRingState> rdma_rings;

  // Shared by the blocks of one stage, which leave them zero.
  alignas(128) Counter<std::int32_t> next_gather_list;
  alignas(128) PerNode<Counter<std::int32_t>> next_from_node;
  std::array<std::array<Counter<std::int32_t>, kMaxChunks>, 2> slots_done;  // By Side.
  PerRank<Counter<std::int32_t>> writes;  // The puts of the current low-latency send, by first hop.
};

/// The state that only this rank reads and writes. It is on the device, so that a replayed graph
/// advances it, and because PCIe does not in general carry atomics to host memory.
struct alignas(128) State {
  std::uint64_t epoch;     // Throughput calls completed.
  std::uint64_t sent;      // Low-latency calls sent.
  std::uint64_t refusals;  // Calls refused, with a digest of their kinds; see `sequence.hpp`.
  std::uint64_t stamp;     // No window slot's signal is above this. The same on every rank.
  std::array<PendingSlot, kPendingSlots> pending_slots;
  // A bit for each pending slot and each staging buffer whose call is sent but not yet received.
  Counter<std::uint32_t> in_flight;
  Counter<std::uint32_t> failed;

  // Shared by the blocks of one stage. The last block puts them back to zero.
  alignas(128) Counter<std::int32_t> next_piece;
  alignas(128) PerRank<Counter<std::int32_t>> next_in_ring;
  alignas(128) PerRank<Counter<std::uint64_t>> terms_before;  // See `TermPusher::first_slot`.
  alignas(128) Counter<std::int32_t> blocks_ended;
  Counter<std::int64_t> bad_id;  // Entries from the first bad id to the end of its array.
  PerRank<Counter<std::int32_t>> tokens_per_rank;
  PerNode<Counter<std::int32_t>> tokens_per_node;
  PerExpert<Counter<std::int32_t>> tokens_per_expert;

  Counter<std::uint64_t> bytes_between_ranks;
  NetworkState network;

  // Only with masks.
  PerRank<Counter<std::uint32_t>> masked;
  PerRank<std::uint64_t> told;  // The epoch of the last low-latency call sent to the peer.
  std::uint16_t rejoins;        // How often the caller has rejoined. It may wrap.
  bool just_rejoined;           // Whether no call has been sent since.

  // Ends `hold_stream`: one for eager calls, and one for captured ones.
  std::array<Counter<std::uint32_t>, 2> hold_over;
  // The position of the call that last copied the flight recorder to the host.
  Counter<std::uint64_t> flight_recorder_copied;
  FlightRecorder flight_recorder;
};

/// The start of a rank's segment, which its local peers map. The window follows and, on one node,
/// the staging buffers. What peers share takes only loads and stores, so it may be in host memory.
struct alignas(4096) ControlBlock {
  PeerSignals peer_signals;
  SharedReason reason;  // The text of the last refusal. Local peers read it.
  State state;          // Unused if the rank has no peer access, and keeps its state elsewhere.
};

}  // namespace shuttle::protocol
