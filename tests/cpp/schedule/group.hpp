// What start-up would make for a scenario's ranks, in plain memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "backend/cpu/executor.hpp"
#include "runtime/calls/low_latency_args.hpp"
#include "runtime/heap.hpp"
#include "runtime/setup/footprint.hpp"
#include "schedule/network.hpp"
#include "schedule/scenario.hpp"

namespace shuttle::test::schedule {

/// Hands out consecutive parts of some memory.
class Arena {
 public:
  Arena(std::byte* start, std::size_t bytes) : start_(start), bytes_(bytes) {}

  std::byte* take(std::size_t bytes, std::size_t alignment) {
    const std::size_t first = protocol::round_up(used_, alignment);
    used_ = first + bytes;
    if (used_ > bytes_) fail("the test's own memory is too small");
    return start_ + first;
  }

 private:
  std::byte* start_;
  std::size_t bytes_;
  std::size_t used_ = 0;
};

/// Only one may exist at a time, since all have the same memory.
class Group {
 public:
  static constexpr std::size_t kHeapBytes = 1 << 20;

  Group(const Scenario& scenario, Scheduler& scheduler) : contexts(scenario.ranks) {
    for (int rank = 0; rank < scenario.ranks; ++rank) {
      static_cast<protocol::RankTopology&>(contexts[rank]) = {rank, scenario.ranks,
                                                              scenario.node_size, scenario.rails};
    }
    const runtime::Footprint footprint(contexts[0], scenario.window_bytes, staging(scenario));
    for (protocol::GroupContext& context : contexts) {
      context.identity = scenario.seed << 8U | 1U;
      context.timeout_ns = kTimeoutNanos;
      context.warning_ns = kTimeoutNanos / 2;
      context.window_bytes = scenario.window_bytes;
      context.staging_buffer_bytes = footprint.staging_buffer_bytes;
      context.masks = scenario.masks;
      context.heap_pages.fill(kHeapBytes / protocol::kHeapPageBytes);
      context.host_status = &executors.emplace_back(cpu::make_executor())->host_status();
      add_memory(context, footprint);
      if (context.spans_nodes()) add_rdma_buffer(context, footprint.rdma_layout, scenario);
    }
    for (int rank = 0; rank < scenario.ranks && contexts[0].spans_nodes(); ++rank) {
      proxies_.emplace_back(scheduler, contexts, rank);
    }
  }

  Arena memory{shared_memory(), kMemoryBytes};
  std::vector<protocol::GroupContext> contexts;
  std::vector<std::unique_ptr<backend::Executor>> executors;
  std::deque<runtime::Heap> heaps;

 private:
  static constexpr std::size_t kPageBytes = 4096;
  static constexpr std::size_t kMemoryBytes = 32 << 20;

  static std::byte* shared_memory() {
    alignas(kPageBytes) static std::array<std::byte, kMemoryBytes> bytes;
    return bytes.data();
  }

  static std::size_t staging(const Scenario& scenario) {
    if (std::ranges::none_of(scenario.calls, &Call::low_latency)) return 0;
    return runtime::staging_bytes_for(
        {.ranks = scenario.ranks,
         .max_tokens = scenario.low_latency_tokens,
         .hidden = kWidestRow,
         .topk = kMaxCallTopK,
         .type = Type::kFloat32,
         .network = {.ranks_per_node = scenario.node_size,
                     .topology = scenario.rails ? Topology::kRails : Topology::kMesh,
                     .eager = scenario.eager},
         .masks = scenario.masks,
         .experts = protocol::kMaxExperts});
  }

  template <typename T>
  T* zeros(std::size_t bytes) {
    return static_cast<T*>(std::memset(memory.take(bytes, kPageBytes), 0, bytes));
  }

  void add_memory(const protocol::GroupContext& owner, const runtime::Footprint& footprint) {
    auto* control = zeros<protocol::ControlBlock>(footprint.segment_bytes);
    contexts[owner.rank].own_state = &control->state;
    std::byte* heap = memory.take(kHeapBytes, kPageBytes);
    heaps.emplace_back(transport::Region{{std::shared_ptr<void>(), heap}, kHeapBytes});
    for (int local_rank = 0; local_rank < owner.local_ranks(); ++local_rank) {
      contexts[owner.local_peer(local_rank)].controls[owner.local_rank()] = control;
      contexts[owner.local_peer(local_rank)].heaps[owner.local_rank()] = heap;
    }
  }

  void add_rdma_buffer(protocol::GroupContext& owner, const protocol::RdmaLayout& layout,
                       const Scenario& scenario) {
    const bool decodes = owner.staging_buffer_bytes > 0;
    owner.network_view.layout = layout;
    owner.network_view.all_pairs = decodes && !scenario.rails;
    owner.network_view.flagged_packets = decodes && scenario.eager;
    owner.network_view.port =
        protocol::PortView::proxied(zeros<protocol::ProxyFifo>(sizeof(protocol::ProxyFifo)));
    owner.network_view.port.signal_order = scenario.signal_order;
    auto* rdma_buffer = zeros<std::byte>(layout.bytes());
    auto* signals = zeros<protocol::Signal>(layout.signals() * sizeof(protocol::Signal));
    for (int local_rank = 0; local_rank < owner.local_ranks(); ++local_rank) {
      contexts[owner.local_peer(local_rank)].network_view.rdma_buffers[owner.local_rank()] =
          rdma_buffer;
      contexts[owner.local_peer(local_rank)].network_view.signals[owner.local_rank()] = signals;
    }
  }

  std::deque<Proxy> proxies_;
};

}  // namespace shuttle::test::schedule
