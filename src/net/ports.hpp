// The ports that there are.
#pragma once

#include <optional>
#include <string>

#include "net/port.hpp"

namespace shuttle::transport {

Port open_libfabric(const Bootstrap& bootstrap, const PortRequest& request);

Port open_nvshmem(const Bootstrap& bootstrap, const PortRequest& request);
/// Collective, and the same on every rank: why `open_nvshmem` would fail, as far as that is known
/// without trying it.
std::optional<std::string> nvshmem_obstacle(const Bootstrap& bootstrap, const PortRequest& request);

}  // namespace shuttle::transport
