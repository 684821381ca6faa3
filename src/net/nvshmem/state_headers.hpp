// The headers that describe NVSHMEM's state on the GPU, wherever this release keeps them.
#pragma once

#include <nvshmem_host.h>

#if __has_include(<non_abi/device/common/nvshmemi_runtime_types.h>)
#include <non_abi/device/common/nvshmemi_runtime_types.h>
#endif

#if __has_include(<non_abi/device/transport/nvshmem_common_ibgda.h>)
#include <non_abi/device/transport/nvshmem_common_ibgda.h>
#else
#include <device_host_transport/nvshmem_common_ibgda.h>
#endif
