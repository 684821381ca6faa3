// What start-up would make for a scenario's ranks, with a wide gap around every piece of memory.
#pragma once

#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "backend/cpu/executor.hpp"
#include "fuzz/input.hpp"
#include "fuzz/scenario.hpp"
#include "runtime/calls/low_latency_args.hpp"
#include "runtime/heap.hpp"
#include "runtime/setup/footprint.hpp"

namespace shuttle::test::fuzz {

class Group {
 public:
  static constexpr std::size_t kHeapBytes = 256 << 10;

  explicit Group(const Scenario& scenario) : contexts(scenario.ranks) {
    constexpr std::size_t kWindowBytes = 16 << 10;  // So that rings wrap.
    for (int rank = 0; rank < scenario.ranks; ++rank) {
      static_cast<protocol::RankTopology&>(contexts[rank]) = {rank, scenario.ranks,
                                                              scenario.node_size, scenario.rails};
    }
    const runtime::Footprint footprint(contexts[0], kWindowBytes, staging(scenario));
    for (protocol::GroupContext& context : contexts) {
      context.identity = 1;
      context.timeout_ns = context.warning_ns = 1'000'000'000;
      context.window_bytes = kWindowBytes;
      context.staging_buffer_bytes = footprint.staging_buffer_bytes;
      context.masks = scenario.masks;
      context.heap_pages.fill(kHeapBytes / protocol::kHeapPageBytes);
      context.host_status = &executors.emplace_back(cpu::make_executor())->host_status();
      add_memory(context, footprint);
      if (context.spans_nodes()) add_rdma_buffer(context, footprint.rdma_layout, scenario);
    }
  }

  /// Stands in for the network: every put that a rank has issued lands.
  void deliver() const {
    for (const protocol::GroupContext& source : contexts) {
      if (!source.network().port.has_proxy) return;
      protocol::ProxyFifo& fifo = source.network().port.fifo();
      while (const auto put = fifo.peek(fifo.taken.read())) {
        land(source, *put);
        fifo.taken.post(fifo.taken.read() + 1);
        fifo.delivered.post(fifo.taken.read());
      }
    }
  }

  std::vector<protocol::GroupContext> contexts;
  std::vector<std::unique_ptr<backend::Executor>> executors;
  std::deque<runtime::Heap> heaps;

 private:
  static std::size_t staging(const Scenario& scenario) {
    return runtime::staging_bytes_for(
        {.ranks = scenario.ranks,
         .max_tokens = scenario.tokens,
         .hidden = Scenario::kHidden,
         .topk = scenario.topk,
         .network = {.ranks_per_node = scenario.node_size,
                     .topology = scenario.rails ? Topology::kRails : Topology::kMesh,
                     .eager = scenario.eager},
         .masks = scenario.masks,
         .experts = scenario.experts()});
  }

  template <typename T>
  T* zeros(std::size_t bytes) {
    constexpr std::size_t kGap = std::size_t{1} << 30U;
    const std::size_t whole = bytes + 2 * kGap;
    void* start = ::mmap(nullptr, whole, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(start != MAP_FAILED, "cannot reserve addresses");
    mappings_.emplace_back(start, [whole](void* mapping) { ::munmap(mapping, whole); });
    void* middle = static_cast<std::byte*>(start) + kGap;
    require(::mprotect(middle, bytes, PROT_READ | PROT_WRITE) == 0, "cannot map memory");
    return static_cast<T*>(middle);
  }

  void add_memory(const protocol::GroupContext& owner, const runtime::Footprint& footprint) {
    auto* control = zeros<protocol::ControlBlock>(footprint.segment_bytes);
    contexts[owner.rank].own_state = &control->state;
    auto* heap = zeros<std::byte>(kHeapBytes);
    heaps.emplace_back(transport::Region{{mappings_.back(), heap}, kHeapBytes});
    for (int local_rank = 0; local_rank < owner.local_ranks(); ++local_rank) {
      contexts[owner.local_peer(local_rank)].controls[owner.local_rank()] = control;
      contexts[owner.local_peer(local_rank)].heaps[owner.local_rank()] = heap;
    }
  }

  void add_rdma_buffer(protocol::GroupContext& owner, const protocol::RdmaLayout& layout,
                       const Scenario& scenario) {
    owner.network_view.layout = layout;
    owner.network_view.all_pairs = !scenario.rails;
    owner.network_view.flagged_packets = scenario.eager;
    owner.network_view.port =
        protocol::PortView::proxied(zeros<protocol::ProxyFifo>(sizeof(protocol::ProxyFifo)));
    auto* rdma_buffer = zeros<std::byte>(layout.bytes());
    auto* signals = zeros<protocol::Signal>(layout.signals() * sizeof(protocol::Signal));
    for (int local_rank = 0; local_rank < owner.local_ranks(); ++local_rank) {
      contexts[owner.local_peer(local_rank)].network_view.rdma_buffers[owner.local_rank()] =
          rdma_buffer;
      contexts[owner.local_peer(local_rank)].network_view.signals[owner.local_rank()] = signals;
    }
  }

  void land(const protocol::GroupContext& source, const protocol::Put& put) const {
    const protocol::RdmaLayout& layout = source.network().layout;
    require(put.peer < source.ranks && source.writes_to(put.peer) &&
                put.signal_op.index() < layout.signals() &&
                std::max(put.from, put.to) + put.bytes <= layout.bytes(),
            "a write that no port could make");
    const protocol::GroupContext& target = contexts[put.peer];
    std::memcpy(target.network().rdma_buffers[target.local_rank()] + put.to,
                source.network().rdma_buffers[source.local_rank()] + put.from, put.bytes);
    target.network().signals[target.local_rank()][put.signal_op.index()].word +=
        put.signal_op.amount();
  }

  std::vector<std::shared_ptr<void>> mappings_;
};

}  // namespace shuttle::test::fuzz
