#pragma once

#include <string>

namespace shuttle::transport::nvshmem {

/// The smallest active MTU among a NIC's active ports, in bytes. Sysfs does not show it, so this
/// asks libibverbs, and throws a Failure if it cannot.
int active_mtu(const std::string& nic);

}  // namespace shuttle::transport::nvshmem
