// A heap that is made after start-up. The caller's all-gather is gone by then, so the ranks gather
// by dispatching a token to every rank. That has a deadline, and hears of refusals and lost ranks.
#pragma once

#include <cstddef>
#include <functional>

#include "backend/executor.hpp"
#include "memory/peer_mapping.hpp"
#include "runtime/heap.hpp"

namespace shuttle::runtime {

/// Gives the stages the heaps of their node.
void set_heaps(protocol::GroupContext& context, const transport::PeerMapping& node);

struct DeferredHeap {
  /// The dispatches' arrays lie in the rank's segment: to allocate or free them later could wait
  /// for a peer's kernel, which is waiting for this rank.
  static std::size_t scratch_bytes(const protocol::GroupContext& context);

  /// Collective. Fills in `context`, `heap` and `node` on every rank, or else on none, and then one
  /// rank warns. No task may be running. `run` runs one to its end, and throws if it fails.
  void make(protocol::GroupContext& context, Heap& heap, backend::Executor& executor,
            const std::function<void(const backend::Task&)>& run) const;

  std::size_t bytes;
  bool allow_fabric;
  std::byte* scratch;
  transport::PeerMapping* node;  // The executor holds it.
};

}  // namespace shuttle::runtime
