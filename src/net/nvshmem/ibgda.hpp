// What the host reads of NVSHMEM's state on the GPU. That state is no part of NVSHMEM's API, and
// so is read only in the minor release whose headers describe it.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "net/nvshmem/queue_pair.hpp"

namespace shuttle::transport::nvshmem {

struct DeviceReader {
  std::function<void*(const char* name)> find;  // A variable of the kernels' image.
  std::function<void(void* to, const void* from, std::size_t bytes)> copy;
};

/// Where IBGDA fails to start, NVSHMEM goes on with a host proxy. Only its kernels' state says so.
bool uses_ibgda(const DeviceReader& device);

/// As many for each other PE, in order of the PEs. None unless IBGDA has reliable connections,
/// which it has by default.
std::vector<QueuePair> find_queue_pairs(const DeviceReader& device, int own_pe, int pes);

}  // namespace shuttle::transport::nvshmem
