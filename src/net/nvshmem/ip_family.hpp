// NVSHMEM looks only for IPv4 addresses unless it is told otherwise. These say when to tell it.
#pragma once

#include <ifaddrs.h>

#include <filesystem>
#include <string>

namespace shuttle::transport::nvshmem {

/// Whether a RoCE NIC has a GID for a routable IPv6 address, and none for an IPv4 address.
bool gids_are_ipv6_only(const std::string& nic, const std::filesystem::path& sysfs = "/sys");

/// The same of the interfaces that are up, but for the loopback: of this host, or of a list.
bool host_is_ipv6_only();
bool interfaces_are_ipv6_only(const ifaddrs* interfaces);

}  // namespace shuttle::transport::nvshmem
