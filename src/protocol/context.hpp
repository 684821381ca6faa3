// The memory that a communicator's stages share. All of it starts as zeros.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "protocol/geometry.hpp"
#include "protocol/journal.hpp"
#include "protocol/limits.hpp"
#include "protocol/mail.hpp"
#include "protocol/network/dock.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol {

template <typename T>
using PerRank = std::array<T, kMaxRanks>;
template <typename T>
using PerPlace = std::array<T, kMaxRanksPerNode>;
template <typename T>
using PerNode = std::array<T, kMaxNodes>;
template <typename T>
using PerExpert = std::array<T, kMaxExperts>;

// What a block's scratch memory must have room for.
constexpr int kScratchRanks = kMaySpanNodes ? kMaxRanks : kMaxRanksPerNode;
constexpr int kScratchNodes = kMaySpanNodes ? kMaxNodes : 1;

/// On one node the low-latency kernels also have a build in which the branches for masks fold
/// away. They would add up to 3% to a call.
#if defined(SHUTTLE_WITHOUT_MASKS) && !defined(SHUTTLE_ACROSS_NODES)
constexpr bool kMayMask = false;
#else
constexpr bool kMayMask = true;
#endif

inline constexpr int kWindowSlots = kMaxRanksPerNode * kMaxSlots;
inline constexpr int kHeapPageBytes = 4096;
inline constexpr int kTickets = 4;  // Two for eager low-latency calls, and two for captured ones.

struct alignas(128) LetterBox {
  Letter letter;
  std::array<std::int32_t, kMaxRanksPerNode + kMaxExperts> counts;
};

/// What the ranks of one node say of the low-latency call in one staging area. No shape moves the
/// briefs, so ranks that disagree about the shape cannot hide that from each other.
struct alignas(128) Manifest {
  PerPlace<Brief> briefs;
  /// Dispatch only. [source][local experts + 1]: a source's rows for each expert, and their sum.
  std::array<std::int32_t, kMaxExperts + 2 * kMaxRanksPerNode> counts;
};

/// Written by neighbours, each to its own entries, and polled by this rank alone. In a group that
/// spans nodes, the letters and the manifests are in the docks instead.
struct Inbox {
  // By the epoch's parity. A rank posts epoch n + 2 only after it has every letter of n + 1, and
  // those were posted by ranks that had finished with n.
  std::array<PerPlace<LetterBox>, 2> letters;
  PerPlace<Signal> done;     // The last epoch in which the peer finished with this rank's memory.
  PerPlace<Signal> refused;  // The mark of the last call that the peer refused.
  Signal any_alarm;          // Spares a waiting rank the look at every alarm.
  PerPlace<Alarm> alarms;
  std::array<Signal, kWindowSlots> filled;  // Slots of the rings in this window.
  std::array<Signal, kWindowSlots> freed;  // Slots of this rank's rings in its neighbours' windows.

  alignas(128) PerPlace<Signal> sent;  // The epoch of the last low-latency call that the peer sent.
  std::array<Manifest, kAreas> manifests;
  PerPlace<RejoinPoint> rejoin_points;
};

/// What a low-latency call holds from its send to its receive.
struct TicketState {
  enum Status : std::uint8_t { kReceived, kOpen, kLost };

  std::uint64_t epoch;
  Counter<std::uint32_t> status;
};

/// All that has passed between two rail peers in the calls so far, by Side of the chunks.
struct LinkState {
  std::array<std::uint64_t, 2> chunks;
  std::array<std::uint64_t, 2> credits;
};

struct alignas(128) NetworkState {
  Counter<std::uint64_t> commands;  // Handed to the proxy.
  alignas(128) Counter<std::uint64_t> bytes;
  alignas(128) Signal taken;      // A nearer copy of the queue's. It may lag, and even step back.
  Counter<std::uint32_t> asking;  // Whether a thread is renewing it.
  Counter<std::uint32_t> jammed;
  PerRank<std::uint64_t> refused;  // The mark of the last refusal that went to the peer.
  PerNode<LinkState> links;

  // Shared by the blocks of one stage, which leave them zero.
  alignas(128) Counter<std::int32_t> next_order;
  alignas(128) PerNode<Counter<std::int32_t>> next_from_node;
  std::array<std::array<Counter<std::int32_t>, kMaxChunks>, 2> slots_done;  // By Side.
  PerRank<Counter<std::int32_t>> writes;  // Of a low-latency send, by the rank that they land on.
};

/// This rank's own. It is on the device, so that a replayed graph advances it.
struct alignas(128) State {
  std::uint64_t epoch;     // Throughput calls completed.
  std::uint64_t sent;      // Low-latency calls sent.
  std::uint64_t refusals;  // Calls refused, with a digest of their kinds; see `sequence.hpp`.
  std::uint64_t stamp;     // No slot's signal is above this. The same on every rank.
  std::array<TicketState, kTickets> tickets;
  Counter<std::uint32_t> in_flight;  // A bit for each ticket and area whose call is not received.
  Counter<std::uint32_t> failed;
  SharedReason reason;  // Of the last refusal; neighbours read it.

  // Shared by the blocks of one stage. The last block puts them back to zero.
  alignas(128) Counter<std::int32_t> next_piece;
  alignas(128) PerRank<Counter<std::int32_t>> next_in_ring;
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

  std::array<Counter<std::uint32_t>, 2> hold_over;  // For eager calls, and for captured ones.
  Counter<std::uint64_t> journal_copied;            // The position of the call that last did so.
  Journal journal;
};

/// The start of a rank's segment, which its neighbours map. The window follows and, on one node,
/// the staging.
struct alignas(4096) Control {
  Inbox inbox;
  State state;
};

enum class Mask : std::uint8_t { kNone, kByCaller, kEnded, kTimedOut, kOutOfStep };

/// A kernel runs on while its process is stopped, and its deadlines wait for the process: this
/// long.
inline constexpr std::uint64_t kLongestStopNanos = 86'400'000'000'000;

/// Host memory in which the stages report, and in which a long wait looks for the host's news.
struct Mailbox {
  Signal planned;  // The ticket of the plan that `rows` and `counts` belong to.
  std::int64_t rows;
  PerExpert<std::int32_t> counts;
  Signal failed;
  Fault fault;
  Reason reason;
  Signal halted;  // A captured call has failed, and waits for the end of the process.
  Signal held;    // One more than the `launch` of an eager call that waits for `released`.
  Journal journal;
  PerRank<Notice> late;   // A Lateness, renewed for as long as the peer is awaited.
  PerRank<Notice> masks;  // A Mask.
  Notice progress;        // It changes while a long call moves rows; see `progress.hpp`.

  // The host writes these.
  Notice aborted;
  Notice launches;  // So far.
  Notice released;  // The caller knows of the failure.
  /// The watchdog's clock, which stands still while the process is stopped. 0 without a watchdog.
  Notice running_ns;
  PerRank<Notice> verdicts;
  /// How long, on that clock, the peer has been awaited with no sign of progress.
  PerRank<Notice> stalled_ns;

  [[nodiscard]] bool failed_or_aborted() { return failed.reached(1) || aborted.read() != 0; }
};

/// A rank's port, and its neighbours' docks.
struct NetworkView {
  DockLayout layout;
  bool all_pairs = false;  // Whether any write leaves its rail.
  bool eager = false;
  Queue* queue = nullptr;  // Null if the stages write through `direct`.
  DirectPort direct{};
  PerPlace<std::byte*> docks{};
  PerPlace<Signal*> bells{};

  template <typename T>
  [[nodiscard]] SHUTTLE_HD T& at(int place, std::int64_t offset) const {
    return *reinterpret_cast<T*>(docks[place] + offset);
  }
};

/// A rank's view of its node: every address is in its own mapping, and is looked up by place.
struct Context : Geometry {
  std::uint64_t identity = 0;  // Random, and the same on every rank.
  std::uint64_t timeout_ns = 0;
  std::uint64_t warning_ns = 0;
  std::int64_t window_bytes = 0;
  std::int64_t area_bytes = 0;
  Mailbox* mailbox = nullptr;
  bool masks = false;  // Whether low-latency calls go on without a rank that is lost.
  bool exits_on_graph_fault = false;
  bool holds_on_fault = false;  // Whether an eager call that fails holds its stream.
  bool captured = false;        // Of this launch, as is the next.
  std::uint32_t launch = 0;     // The low bits of its number.
  PerPlace<Control*> controls{};

  /// Not in a low-latency stage.
  [[nodiscard]] SHUTTLE_HD std::byte* heap(int owner) const;
  [[nodiscard]] SHUTTLE_HD std::int64_t heap_bytes(int owner) const;

  /// Only where the group spans nodes.
  [[nodiscard]] SHUTTLE_HD const NetworkView& network() const;
  /// Through the network.
  [[nodiscard]] SHUTTLE_HD bool writes_to(int peer) const {
    return !is_neighbour(peer) && (network().all_pairs || place_of(peer) == place());
  }
  [[nodiscard]] SHUTTLE_HD bool eager() const { return spans_nodes() && network().eager; }

  [[nodiscard]] SHUTTLE_HD bool masking() const { return kMayMask && masks; }
  /// A rank always serves itself.
  [[nodiscard]] SHUTTLE_HD bool masked(int peer) const {
    return masking() && peer != rank && state().masked[peer].read() != 0;
  }

  [[nodiscard]] SHUTTLE_HD Inbox& inbox(int owner) const { return controls[owner]->inbox; }
  [[nodiscard]] SHUTTLE_HD Inbox& inbox() const { return inbox(place()); }
  [[nodiscard]] SHUTTLE_HD State& state() const { return controls[place()]->state; }
  [[nodiscard]] SHUTTLE_HD std::byte* window(int owner) const {
    return reinterpret_cast<std::byte*>(controls[owner] + 1);
  }
  [[nodiscard]] SHUTTLE_HD std::byte* area(int owner, std::uint64_t epoch) const {
    if (spans_nodes()) return network().docks[owner] + network().layout.area(epoch);
    if (SHUTTLE_FAULT(staging_reused_too_soon)) epoch %= kAreas - 1;
    return window(owner) + window_bytes + static_cast<std::int64_t>(epoch % kAreas) * area_bytes;
  }
};

struct NodeContext : Context {
  PerPlace<std::byte*> heaps{};
  PerPlace<std::uint32_t> heap_pages{};
};

/// What the host holds. A launch takes longer the more parameters it has, so a kernel for one node
/// takes only the base that it uses.
struct GroupContext : NodeContext {
  NetworkView network_view;
};
using KernelContext = std::conditional_t<kMaySpanNodes, GroupContext, NodeContext>;
using LowLatencyContext = std::conditional_t<kMaySpanNodes, GroupContext, Context>;

// NOLINTBEGIN(cppcoreguidelines-pro-type-static-cast-downcast): see GroupContext.
SHUTTLE_HD std::byte* Context::heap(int owner) const {
  return static_cast<const NodeContext*>(this)->heaps[owner];
}

SHUTTLE_HD std::int64_t Context::heap_bytes(int owner) const {
  return std::int64_t{static_cast<const NodeContext*>(this)->heap_pages[owner]} * kHeapPageBytes;
}

SHUTTLE_HD const NetworkView& Context::network() const {
  return static_cast<const GroupContext*>(this)->network_view;
}
// NOLINTEND(cppcoreguidelines-pro-type-static-cast-downcast)

}  // namespace shuttle::protocol
