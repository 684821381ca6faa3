// Which ranks are on one host.
#pragma once

#include <sys/stat.h>

#include <array>
#include <cstdint>
#include <fstream>
#include <string>

namespace shuttle::transport {

/// Names this thread's namespace of a kind such as "net"; 0 if it cannot be found.
inline std::uint64_t namespace_id(const std::string& kind) {
  struct stat status{};
  return ::stat(("/proc/thread-self/ns/" + kind).c_str(), &status) == 0 ? status.st_ino : 0;
}

/// Ranks with the same can pass each other descriptors. Containers on one machine share its boot
/// id, but their sockets meet only if they also share a network namespace.
struct HostId {
  std::array<char, 40> boot{};
  std::uint64_t network = 0;

  static HostId here() {
    HostId id;
    std::ifstream("/proc/sys/kernel/random/boot_id").getline(id.boot.data(), id.boot.size());
    id.network = namespace_id("net");
    return id;
  }

  bool operator==(const HostId&) const = default;
};

}  // namespace shuttle::transport
