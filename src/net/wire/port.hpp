// The test wire: a network between the ranks of one host that does the worst that a real one may.
// It delays each packet at random, and so reorders packets and puts. It reads a packet only when
// that lands, and on rails it has no way to another rail.
#pragma once

#include "net/port.hpp"

namespace shuttle::transport::wire {

/// SHUTTLE_WIRE sets its delays.
Port open(const Bootstrap& bootstrap, const PortRequest& request);

}  // namespace shuttle::transport::wire
