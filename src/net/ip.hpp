// This host's IP addresses and routes, in either family.
#pragma once

#include <netinet/in.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace shuttle::transport {

/// An IPv4 address is mapped into IPv6, as it is in a RoCE GID. All zeros stand for none.
struct IpAddress {
  std::array<std::uint8_t, 16> bytes{};

  static IpAddress loopback();
  /// None for another family.
  static IpAddress of(const sockaddr& address);
  /// Takes IPv6's notation. None for anything else.
  static IpAddress parse(const std::string& text);

  [[nodiscard]] bool is_ipv4() const;
  /// With `port` in the network's order, for a socket of that family. It has no family if such a
  /// socket cannot reach it.
  [[nodiscard]] sockaddr_storage for_socket(int family, in_port_t port) const;

  explicit operator bool() const { return *this != IpAddress{}; }
  bool operator==(const IpAddress&) const = default;
};

/// Those that another host may reach. The interfaces that NCCL_SOCKET_IFNAME admits come first, and
/// IPv4 before IPv6. Otherwise the order is the kernel's, which usually begins with the management
/// network.
std::vector<IpAddress> outward_addresses();

/// That of the default route; empty if there is none. `tables` holds route and ipv6_route.
std::string default_interface(const std::filesystem::path& tables = "/proc/thread-self/net");

}  // namespace shuttle::transport
