// The GPU-initiated port: kernels issue their puts themselves, through NVSHMEM.
#pragma once

#include "net/port.hpp"

// NOLINTNEXTLINE(modernize-avoid-c-arrays): shuttle_gpu_port() defines it, in CMake.
extern "C" unsigned long long shuttle_kernels_nvshmem[];

namespace shuttle::transport::nvshmem {

Port open(const Bootstrap& bootstrap, const PortRequest& request);
PortReport describe(bool for_gpus);

}  // namespace shuttle::transport::nvshmem
