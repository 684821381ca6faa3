// What every stage is given: the group's shape, and where its shared memory lies.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <variant>

#include "protocol/state/control_block.hpp"
#include "protocol/state/host_status.hpp"

namespace shuttle::protocol {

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
struct NodeView {
  std::uint64_t identity = 0;  // Random, and the same on every rank.
  std::uint64_t timeout_ns = 0;
  std::uint64_t warning_ns = 0;
  std::int64_t window_bytes = 0;
  std::int64_t staging_buffer_bytes = 0;
  HostStatus* host_status = nullptr;
  State* own_state = nullptr;
  bool masks = false;  // Whether low-latency calls go on without a rank that is lost.
  bool exits_on_graph_fault = false;
  bool holds_on_fault = false;  // Whether an eager call that fails holds its stream.
  bool captured = false;        // Whether this launch is captured in a graph.
  std::uint32_t launch = 0;     // The low bits of this launch's number.
  PerLocalRank<ControlBlock*> controls{};
};

/// A launch takes longer the more parameters it has, so a context holds only what its variant uses.
template <Variant V>
struct Context : BasicTopology<V>, NodeView {
  using BasicTopology<V>::rank, BasicTopology<V>::local_rank, BasicTopology<V>::local_rank_of,
      BasicTopology<V>::same_node, BasicTopology<V>::spans_nodes;

  [[no_unique_address]] std::conditional_t<V::kMaySpanNodes, NetworkView, std::monostate>
      network_view{};

  static Context of(const Context<AnyGroup>& whole) {
    const auto topology = std::bit_cast<BasicTopology<V>, RankTopology>(whole);
    if constexpr (V::kMaySpanNodes) {
      return {topology, whole, whole.network_view};
    } else {
      return {topology, whole};
    }
  }

  /// Only where the group spans nodes.
  [[nodiscard]] SHUTTLE_HD const NetworkView& network() const {
    if constexpr (V::kMaySpanNodes) {
      return network_view;
    } else {
      __builtin_unreachable();
    }
  }
  /// Whether this rank sends puts to `peer` over the network.
  [[nodiscard]] SHUTTLE_HD bool writes_to(int peer) const {
    return !same_node(peer) && (network().all_pairs || local_rank_of(peer) == local_rank());
  }
  [[nodiscard]] SHUTTLE_HD bool flagged_packets() const {
    return spans_nodes() && network().flagged_packets;
  }

  [[nodiscard]] SHUTTLE_HD bool masking() const { return V::kMayMask && masks; }
  /// A rank never counts itself as masked.
  [[nodiscard]] SHUTTLE_HD bool masked(int peer) const {
    return masking() && peer != rank && state().masked[peer].read() != 0;
  }

  [[nodiscard]] SHUTTLE_HD PeerSignals& peer_signals(int owner) const {
    return controls[owner]->peer_signals;
  }
  [[nodiscard]] SHUTTLE_HD PeerSignals& peer_signals() const { return peer_signals(local_rank()); }
  [[nodiscard]] SHUTTLE_HD State& state() const { return *own_state; }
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

/// For the stages that reach their local peers' tensors in place.
template <Variant V>
struct HeapContext : Context<V> {
  PerLocalRank<std::byte*> heaps{};
  PerLocalRank<std::uint32_t> heap_pages{};

  static HeapContext of(const HeapContext<AnyGroup>& whole) {
    return {Context<V>::of(whole), whole.heaps, whole.heap_pages};
  }

  [[nodiscard]] SHUTTLE_HD std::int64_t heap_bytes(int owner) const {
    return std::int64_t{heap_pages[owner]} * kHeapPageBytes;
  }
};

/// What the host holds. Each stage gets the part `of` it that it declares.
using GroupContext = HeapContext<AnyGroup>;

}  // namespace shuttle::protocol
