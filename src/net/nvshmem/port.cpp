// The port through which kernels issue their writes themselves.
#include "net/nvshmem/library.hpp"
#include "net/nvshmem/world.hpp"
#include "net/ports.hpp"

namespace shuttle::transport {
namespace {

/// Only a running NVSHMEM knows which peers it reaches over NVLink, which can span hosts.
void check_order(const PortRequest& request, const protocol::DirectPort& direct) {
  for (const int peer : request.peers()) {
    if (nvshmem::library().nvshmem_ptr(direct.rdma_buffer, peer / direct.ranks_per_pe) == nullptr)
      continue;
    throw Failure(concat("eager delivery cannot reach rank ", peer,
                         ", because NVSHMEM's copies between GPUs land in any order"),
                  "set NVSHMEM_DISABLE_P2P=1, or turn eager delivery off");
  }
}

}  // namespace

Port open_nvshmem(const Bootstrap& bootstrap, const PortRequest& request) {
  nvshmem::Session session(bootstrap, request);
  session.join();

  // Its end has nothing to wait for: the memory and the connections stay with the process.
  // NVSHMEM's own wait for them would never end if a peer were gone.
  Port port;
  port.owner = std::make_shared<char>();
  const auto signal_bytes = protocol::round_up<std::size_t>(
      request.signals * sizeof(protocol::Signal), protocol::kPacketBytes);
  const nvshmem::Slab& slab = session.take(signal_bytes + request.rdma_bytes, port.owner);

  const int own = request.topology.local_rank();
  for (int local_rank = 0; local_rank < request.topology.node_size; ++local_rank) {
    // The rank has two mappings of its own slab. A kernel that wrote through one need not see that
    // through the other, so it gets only the one that NVSHMEM reads.
    std::byte* start = local_rank == own ? slab.symmetric : slab.regions[local_rank].data();
    port.signals.push_back(reinterpret_cast<protocol::Signal*>(start));
    port.rdma_buffers.push_back(start + signal_bytes);
  }
  port.direct = {port.rdma_buffers[own], port.signals[own], session.plan().ranks_per_pe};
  port.bytes = slab.bytes;
  port.description = session.describe();
  if (request.in_order) bootstrap.run([&] { check_order(request, port.direct); });
  return port;
}

std::optional<std::string> nvshmem_obstacle(const Bootstrap& bootstrap,
                                            const PortRequest& request) {
  try {
    const nvshmem::Session session(bootstrap, request);
  } catch (const StartupFailure& failure) {
    return concat("rank ", failure.culprit(), ": ", failure.what());
  }
  return std::nullopt;
}

}  // namespace shuttle::transport
