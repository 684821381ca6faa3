// What every stage is given: the group's shape, and where its shared memory lies.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "protocol/state/control_block.hpp"
#include "protocol/state/host_status.hpp"

namespace shuttle::protocol {

// What a block's scratch memory must have room for.
constexpr int kScratchRanks = kMaySpanNodes ? kMaxRanks : kMaxRanksPerNode;
constexpr int kScratchNodes = kMaySpanNodes ? kMaxNodes : 1;

/// On one node the low-latency kernels also have a build in which the branches for masks fold away,
/// so that a communicator without masks does not pay for them.
#if defined(SHUTTLE_WITHOUT_MASKS) && !defined(SHUTTLE_ACROSS_NODES)
constexpr bool kMayMask = false;
#else
constexpr bool kMayMask = true;
#endif

inline constexpr int kHeapPageBytes = 4096;

/// A rank's network port, and the RDMA buffers and signals of its local peers.
struct NetworkView {
  RdmaLayout layout;
  bool all_pairs = false;  // Whether any put goes to a rank on another rail.
  bool flagged_packets = false;
  PortView port;
  PerLocalRank<std::byte*> rdma_buffers{};
  PerLocalRank<Signal*> signals{};

  template <typename T>
  [[nodiscard]] SHUTTLE_HD T& at(int local_rank, std::int64_t offset) const {
    return *reinterpret_cast<T*>(rdma_buffers[local_rank] + offset);
  }
};

/// A rank's view of its node. Every address is in its own mapping, and is indexed by local rank.
struct Context : RankTopology {
  std::uint64_t identity = 0;  // Random, and the same on every rank.
  std::uint64_t timeout_ns = 0;
  std::uint64_t warning_ns = 0;
  std::int64_t window_bytes = 0;
  std::int64_t staging_buffer_bytes = 0;
  HostStatus* host_status = nullptr;
  bool masks = false;  // Whether low-latency calls go on without a rank that is lost.
  bool exits_on_graph_fault = false;
  bool holds_on_fault = false;  // Whether an eager call that fails holds its stream.
  bool captured = false;        // Whether this launch is captured in a graph.
  std::uint32_t launch = 0;     // The low bits of this launch's number.
  PerLocalRank<ControlBlock*> controls{};

  /// Not in a low-latency stage.
  [[nodiscard]] SHUTTLE_HD std::byte* heap(int owner) const;
  [[nodiscard]] SHUTTLE_HD std::int64_t heap_bytes(int owner) const;

  /// Only where the group spans nodes.
  [[nodiscard]] SHUTTLE_HD const NetworkView& network() const;
  /// Whether this rank sends puts to `peer` over the network.
  [[nodiscard]] SHUTTLE_HD bool writes_to(int peer) const {
    return !same_node(peer) && (network().all_pairs || local_rank_of(peer) == local_rank());
  }
  [[nodiscard]] SHUTTLE_HD bool flagged_packets() const {
    return spans_nodes() && network().flagged_packets;
  }

  [[nodiscard]] SHUTTLE_HD bool masking() const { return kMayMask && masks; }
  /// A rank never counts itself as masked.
  [[nodiscard]] SHUTTLE_HD bool masked(int peer) const {
    return masking() && peer != rank && state().masked[peer].read() != 0;
  }

  [[nodiscard]] SHUTTLE_HD PeerSignals& peer_signals(int owner) const {
    return controls[owner]->peer_signals;
  }
  [[nodiscard]] SHUTTLE_HD PeerSignals& peer_signals() const { return peer_signals(local_rank()); }
  [[nodiscard]] SHUTTLE_HD State& state() const { return controls[local_rank()]->state; }
  [[nodiscard]] SHUTTLE_HD std::byte* window(int owner) const {
    return reinterpret_cast<std::byte*>(controls[owner] + 1);
  }
  [[nodiscard]] SHUTTLE_HD std::byte* staging_buffer(int owner, std::uint64_t epoch) const {
    if (spans_nodes())
      return network().rdma_buffers[owner] + network().layout.staging_buffer(epoch);
    if (SHUTTLE_FAULT(staging_reused_too_soon)) epoch %= kStagingBuffers - 1;
    return window(owner) + window_bytes +
           static_cast<std::int64_t>(epoch % kStagingBuffers) * staging_buffer_bytes;
  }
};

struct NodeContext : Context {
  PerLocalRank<std::byte*> heaps{};
  PerLocalRank<std::uint32_t> heap_pages{};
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
