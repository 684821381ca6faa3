// What the kernels need to issue puts through NVSHMEM. The context's PortView holds it.
#pragma once

#include <cstddef>

#include "net/nvshmem/queue_pair.hpp"
#include "protocol/base/atomics.hpp"

namespace shuttle::transport::nvshmem {

struct DeviceState {
  std::byte* rdma_buffer;  // Symmetric addresses.
  protocol::Signal* signals;
  int ranks_per_pe;  // A peer's PE is its rank divided by this.
  int rail;          // And the remainder is this, for every peer.
  QueuePairs queue_pairs;
};

}  // namespace shuttle::transport::nvshmem
