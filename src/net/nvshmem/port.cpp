// The port through which kernels issue their writes themselves.
#include "net/nvshmem/library.hpp"
#include "net/nvshmem/world.hpp"
#include "net/ports.hpp"

namespace shuttle::transport {
namespace {

/// Only a running NVSHMEM knows which peers it reaches over NVLink, which can span hosts.
void check_order(const PortRequest& request, const protocol::DirectPort& direct) {
  for (const int peer : request.peers()) {
    if (nvshmem::library().nvshmem_ptr(direct.dock, peer / direct.ranks_per_pe) == nullptr)
      continue;
    throw Failure(concat("eager delivery cannot reach rank ", peer,
                         ", because NVSHMEM's copies between GPUs land in any order"),
                  "set NVSHMEM_DISABLE_P2P=1, or turn eager delivery off");
  }
}

}  // namespace

Port open_nvshmem(const Rounds& rounds, const PortRequest& request) {
  nvshmem::Visit visit(rounds, request);
  visit.join();

  // Its end has nothing to wait for: the memory and the connections stay with the process.
  // NVSHMEM's own wait for them would never end if a peer were gone.
  Port port;
  port.owner = std::make_shared<char>();
  const auto bell_bytes = protocol::round_up<std::size_t>(request.bells * sizeof(protocol::Signal),
                                                          protocol::kPacketBytes);
  const nvshmem::Slab& slab = visit.take(bell_bytes + request.dock_bytes, port.owner);

  const int own = request.geometry.place();
  for (int place = 0; place < request.geometry.node_size; ++place) {
    // The rank has two mappings of its own slab. A kernel that wrote through one need not see that
    // through the other, so it gets only the one that NVSHMEM reads.
    std::byte* start = place == own ? slab.symmetric : slab.regions[place].data();
    port.bells.push_back(reinterpret_cast<protocol::Signal*>(start));
    port.docks.push_back(start + bell_bytes);
  }
  port.direct = {port.docks[own], port.bells[own], visit.plan().ranks_per_pe};
  port.bytes = slab.bytes;
  port.description = visit.describe();
  if (request.in_order) rounds.run([&] { check_order(request, port.direct); });
  return port;
}

std::optional<std::string> nvshmem_obstacle(const Rounds& rounds, const PortRequest& request) {
  try {
    const nvshmem::Visit visit(rounds, request);
  } catch (const StartupFailure& failure) {
    return concat("rank ", failure.culprit(), ": ", failure.what());
  }
  return std::nullopt;
}

}  // namespace shuttle::transport
