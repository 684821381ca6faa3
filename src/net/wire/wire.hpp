// The test wire: a network between the ranks of one host that does the worst that a real one may.
// It delays each packet at random, and so reorders packets and writes. It reads a packet only when
// that lands, and on rails it has no way to another rail.
#pragma once

#include <chrono>
#include <cstdint>

#include "net/port.hpp"

namespace shuttle::transport {

struct WireSpec {
  std::uint64_t seed = 0;
  std::chrono::nanoseconds latency{};
  std::chrono::nanoseconds jitter{};  // The most that is added to it, for each packet.
  std::chrono::nanoseconds signal{};  // From a write's last packet to its chime.
  std::chrono::nanoseconds
      lag{};           // From then, when the sender is told, until a node's first rank is.
  bool split = false;  // Whether the parts of a packet land in any order.
  bool lie = false;    // Whether it denies that.
};

Port open_wire(const Bootstrap& bootstrap, const PortRequest& request, const WireSpec& spec);

}  // namespace shuttle::transport
