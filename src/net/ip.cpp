#include "net/ip.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <net/route.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>

#include "net/name_filter.hpp"

namespace shuttle::transport {
namespace {

constexpr std::array<std::uint8_t, 12> kMappedPrefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

IpAddress mapped(in_addr_t ipv4) {
  IpAddress address;
  std::ranges::copy(kMappedPrefix, address.bytes.begin());
  std::memcpy(&address.bytes[kMappedPrefix.size()], &ipv4, sizeof(ipv4));
  return address;
}

/// IPv6's link-local addresses do, and a scope means nothing to another host.
bool needs_scope(const IpAddress& address) {
  return address.bytes[0] == 0xfe && (address.bytes[1] & 0xc0U) == 0x80;
}

struct DefaultRoute {
  std::string interface;
  bool link_local_gateway;
};

/// The kernel lists the routes to one destination by their metrics.
std::optional<DefaultRoute> default_ipv4_route(std::ifstream table) {
  for (std::string line; std::getline(table, line);) {
    std::string interface;
    std::string destination;
    in_addr_t gateway = 0;
    std::istringstream(line) >> interface >> destination >> std::hex >> gateway;
    constexpr in_addr_t kLinkLocalNetwork = 0xa9fe;  // 169.254
    if (destination == "00000000" && interface != "*")
      return DefaultRoute{interface, ntohl(gateway) >> 16U == kLinkLocalNetwork};
  }
  return std::nullopt;
}

std::string default_ipv6_interface(std::ifstream table) {
  for (std::string line; std::getline(table, line);) {
    std::istringstream fields(line);
    std::string ignored;
    std::string prefix_length;
    fields >> ignored >> prefix_length;
    for (int i = 0; i < 6; ++i) fields >> ignored;  // Source, next hop, metric and counters.
    unsigned flags = 0;
    std::string interface;
    fields >> std::hex >> flags >> interface;
    if (prefix_length == "00" && (flags & RTF_REJECT) == 0) return interface;
  }
  return {};
}

}  // namespace

IpAddress IpAddress::loopback() { return mapped(htonl(INADDR_LOOPBACK)); }

IpAddress IpAddress::of(const sockaddr& address) {
  if (address.sa_family == AF_INET)
    return mapped(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr);
  IpAddress found;
  if (address.sa_family == AF_INET6) {
    std::memcpy(found.bytes.data(), &reinterpret_cast<const sockaddr_in6&>(address).sin6_addr,
                found.bytes.size());
  }
  return found;
}

IpAddress IpAddress::parse(const std::string& text) {
  IpAddress address;
  return ::inet_pton(AF_INET6, text.c_str(), address.bytes.data()) == 1 ? address : IpAddress{};
}

bool IpAddress::is_ipv4() const {
  return std::equal(kMappedPrefix.begin(), kMappedPrefix.end(), bytes.begin());
}

sockaddr_storage IpAddress::for_socket(int family, in_port_t port) const {
  sockaddr_storage storage{};
  if (family == AF_INET6) {
    sockaddr_in6 address{AF_INET6, port, 0, {}, 0};
    std::memcpy(&address.sin6_addr, bytes.data(), bytes.size());
    std::memcpy(&storage, &address, sizeof(address));
  } else if (is_ipv4() || !*this) {
    sockaddr_in address{AF_INET, port, {}, {}};
    std::memcpy(&address.sin_addr, &bytes[kMappedPrefix.size()], sizeof(address.sin_addr));
    std::memcpy(&storage, &address, sizeof(address));
  }
  return storage;
}

std::vector<IpAddress> outward_addresses() {
  const NameFilter preferred = NameFilter::for_interfaces();
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return {};
  std::multimap<std::pair<bool, bool>, IpAddress> ranked;
  for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
    if (one->ifa_addr == nullptr || (one->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    const IpAddress address = IpAddress::of(*one->ifa_addr);
    if (address && !needs_scope(address))
      ranked.emplace(std::pair(!preferred.admits(one->ifa_name), !address.is_ipv4()), address);
  }
  ::freeifaddrs(first);
  std::vector<IpAddress> addresses;
  addresses.reserve(ranked.size());
  for (const auto& [order, address] : ranked) addresses.push_back(address);
  return addresses;
}

std::string default_interface(const std::filesystem::path& tables) {
  const auto ipv4 = default_ipv4_route(std::ifstream(tables / "route"));
  std::string ipv6 = default_ipv6_interface(std::ifstream(tables / "ipv6_route"));
  // An IPv6 pod may also have a link-local IPv4 route, which leads only out of the cluster.
  if (ipv4 && (!ipv4->link_local_gateway || ipv6.empty())) return ipv4->interface;
  return ipv6;
}

}  // namespace shuttle::transport
