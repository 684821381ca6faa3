// The GPU-initiated port: kernels issue their puts themselves, through NVSHMEM.
#pragma once

#include "net/port.hpp"

namespace shuttle::transport::nvshmem {

void check(const Bootstrap& bootstrap, const PortRequest& request);
Port open(const Bootstrap& bootstrap, const PortRequest& request);
PortReport describe(bool for_gpus);

}  // namespace shuttle::transport::nvshmem
