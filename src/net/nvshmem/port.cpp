#include "net/nvshmem/port.hpp"

#include <algorithm>

#include "net/nvshmem/device_state.hpp"
#include "net/nvshmem/library.hpp"
#include "net/nvshmem/world.hpp"

namespace shuttle::transport::nvshmem {
namespace {

/// Only a running NVSHMEM knows which peers it reaches over NVLink, which can span hosts.
bool is_mapped(const DeviceState& state, int peer) {
  return library().nvshmem_ptr(state.rdma_buffer, peer / state.ranks_per_pe) != nullptr;
}

void check_peers_unmapped(const PortRequest& request, const DeviceState& state) {
  for (const int peer : request.peers()) {
    if (!is_mapped(state, peer)) continue;
    throw Failure(concat("eager delivery cannot reach rank ", peer,
                         ", because NVSHMEM's copies between GPUs land in any order"),
                  "set NVSHMEM_DISABLE_P2P=1, or turn eager delivery off");
  }
}

}  // namespace

Port open(const Bootstrap& bootstrap, const PortRequest& request) {
  Session session(bootstrap, request);
  if (request.needs_deadlines && request.masks) {
    throw StartupFailure(0,
                         "masks need fences, and NVSHMEM's wait for a dead peer with no deadline; "
                         "set SHUTTLE_NETWORK to choose a network yourself");
  }
  session.join();
  if (request.needs_deadlines) session.expect_deadlines();

  // Its end has nothing to wait for: the memory and the connections stay with the process.
  // NVSHMEM's own wait for them would never end if a peer were gone.
  Port port;
  port.owner = std::make_shared<char>();
  const auto signal_bytes = protocol::round_up<std::size_t>(
      request.signals * sizeof(protocol::Signal), protocol::kPacketBytes);
  const Slab& slab = session.take(signal_bytes + request.rdma_bytes, port.owner);

  const int own = request.topology.local_rank();
  for (int local_rank = 0; local_rank < request.topology.node_size; ++local_rank) {
    // The rank has two mappings of its own slab. A kernel that wrote through one need not see that
    // through the other, so it gets only the one that NVSHMEM reads.
    std::byte* start = local_rank == own ? slab.symmetric : slab.regions[local_rank].data();
    port.signals.push_back(reinterpret_cast<protocol::Signal*>(start));
    port.rdma_buffers.push_back(start + signal_bytes);
  }
  // With masks a call must outlast a dead peer's queue. NVSHMEM's waits end when its retries do.
  const int ranks_per_pe = session.plan().ranks_per_pe;
  const DeviceState state{port.rdma_buffers[own], port.signals[own], ranks_per_pe,
                          request.topology.rank % ranks_per_pe,
                          request.masks ? QueuePairs{} : session.queue_pairs()};
  port.view = protocol::PortView::gpu_initiated(state);
  port.view.copies =
      std::ranges::any_of(request.peers(), [&](int peer) { return is_mapped(state, peer); });
  // NVSHMEM's "Memory Ordering": what a PE has issued to a peer before `nvshmem_fence` is delivered
  // before what it issues after. Nothing else orders two puts. But with IBGDA the fence waits until
  // the writes to all peers have completed, with no deadline, and a send must wait for nobody.
  if (!session.has_ibgda()) port.view.signal_order = protocol::SignalOrder::kIfFenced;
  port.bytes = slab.bytes;
  port.description = session.describe();
  if (request.in_order) bootstrap.run([&] { check_peers_unmapped(request, state); });
  return port;
}

PortReport describe(bool /*for_gpus*/) { return {library().version, std::nullopt}; }

}  // namespace shuttle::transport::nvshmem
