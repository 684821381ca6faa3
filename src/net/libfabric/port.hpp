// The port whose proxy thread drives libfabric.
#pragma once

#include "net/port.hpp"

namespace shuttle::transport::libfabric {

Port open(const Bootstrap& bootstrap, const PortRequest& request);
PortReport describe(bool for_gpus);

}  // namespace shuttle::transport::libfabric
