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
#include "runtime/calls/low_latency.hpp"
#include "runtime/heap.hpp"
#include "runtime/setup/footprint.hpp"

namespace shuttle::test::fuzz {

class Group {
 public:
  static constexpr std::size_t kHeapBytes = 256 << 10;

  explicit Group(const Scenario& scenario) : contexts(scenario.ranks) {
    constexpr std::size_t kWindowBytes = 16 << 10;  // So that rings wrap.
    for (int rank = 0; rank < scenario.ranks; ++rank) {
      static_cast<protocol::Geometry&>(contexts[rank]) = {rank, scenario.ranks, scenario.node_size,
                                                          scenario.rails};
    }
    const runtime::Footprint footprint(contexts[0], kWindowBytes, staging(scenario));
    for (protocol::GroupContext& context : contexts) {
      context.identity = 1;
      context.timeout_ns = context.warning_ns = 1'000'000'000;
      context.window_bytes = kWindowBytes;
      context.area_bytes = footprint.area_bytes;
      context.masks = scenario.masks;
      context.heap_pages.fill(kHeapBytes / protocol::kHeapPageBytes);
      context.mailbox = &executors.emplace_back(cpu::make_executor())->mailbox();
      add_memory(context, footprint);
      if (context.spans_nodes()) add_dock(context, footprint.dock, scenario);
    }
  }

  /// Plays the network: every write that a rank has asked for lands.
  void deliver() const {
    for (const protocol::GroupContext& source : contexts) {
      protocol::Queue* queue = source.network().queue;
      if (queue == nullptr) return;
      while (const auto write = queue->peek(queue->taken.read())) {
        land(source, *write);
        queue->taken.post(queue->taken.read() + 1);
        queue->delivered.post(queue->taken.read());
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

  void add_memory(const protocol::Context& owner, const runtime::Footprint& footprint) {
    auto* control = zeros<protocol::Control>(footprint.segment_bytes);
    auto* heap = zeros<std::byte>(kHeapBytes);
    heaps.emplace_back(transport::Region{{mappings_.back(), heap}, kHeapBytes});
    for (int place = 0; place < owner.neighbours(); ++place) {
      contexts[owner.neighbour(place)].controls[owner.place()] = control;
      contexts[owner.neighbour(place)].heaps[owner.place()] = heap;
    }
  }

  void add_dock(protocol::GroupContext& owner, const protocol::DockLayout& layout,
                const Scenario& scenario) {
    owner.network_view.layout = layout;
    owner.network_view.all_pairs = !scenario.rails;
    owner.network_view.eager = scenario.eager;
    owner.network_view.queue = zeros<protocol::Queue>(sizeof(protocol::Queue));
    auto* dock = zeros<std::byte>(layout.bytes());
    auto* bells = zeros<protocol::Signal>(layout.bells() * sizeof(protocol::Signal));
    for (int place = 0; place < owner.neighbours(); ++place) {
      contexts[owner.neighbour(place)].network_view.docks[owner.place()] = dock;
      contexts[owner.neighbour(place)].network_view.bells[owner.place()] = bells;
    }
  }

  void land(const protocol::Context& source, const protocol::Write& write) const {
    const protocol::DockLayout& layout = source.network().layout;
    require(write.peer < source.ranks && source.writes_to(write.peer) &&
                write.chime.bell() < layout.bells() &&
                std::max(write.from, write.to) + write.bytes <= layout.bytes(),
            "a write that no port could make");
    const protocol::Context& target = contexts[write.peer];
    std::memcpy(target.network().docks[target.place()] + write.to,
                source.network().docks[source.place()] + write.from, write.bytes);
    target.network().bells[target.place()][write.chime.bell()].word += write.chime.amount();
  }

  std::vector<std::shared_ptr<void>> mappings_;
};

}  // namespace shuttle::test::fuzz
