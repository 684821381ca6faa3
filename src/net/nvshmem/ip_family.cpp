#include "net/nvshmem/ip_family.hpp"

#include <arpa/inet.h>
#include <net/if.h>
#include <netinet/in.h>

#include <fstream>
#include <memory>

namespace shuttle::transport::nvshmem {
namespace {

/// Every interface has a link-local address, and unused GIDs are zeros.
bool routable(const in6_addr& address) {
  return !IN6_IS_ADDR_UNSPECIFIED(&address) && !IN6_IS_ADDR_LINKLOCAL(&address);
}

}  // namespace

bool gids_are_ipv6_only(const std::string& nic, const std::filesystem::path& sysfs) {
  using std::filesystem::directory_iterator;
  bool ipv6 = false;
  std::error_code absent;
  for (const auto& port : directory_iterator(sysfs / "class/infiniband" / nic / "ports", absent)) {
    for (const auto& file : directory_iterator(port.path() / "gids", absent)) {
      std::string text;
      std::ifstream(file.path()) >> text;
      in6_addr gid{};
      if (::inet_pton(AF_INET6, text.c_str(), &gid) != 1) continue;
      if (IN6_IS_ADDR_V4MAPPED(&gid)) return false;
      ipv6 = ipv6 || routable(gid);
    }
  }
  return ipv6;
}

bool host_is_ipv6_only() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return false;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  return interfaces_are_ipv6_only(first);
}

bool interfaces_are_ipv6_only(const ifaddrs* interfaces) {
  bool ipv6 = false;
  for (const ifaddrs* one = interfaces; one != nullptr; one = one->ifa_next) {
    if (one->ifa_addr == nullptr || (one->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    if (one->ifa_addr->sa_family == AF_INET) return false;
    if (one->ifa_addr->sa_family != AF_INET6) continue;
    ipv6 = ipv6 || routable(reinterpret_cast<const sockaddr_in6*>(one->ifa_addr)->sin6_addr);
  }
  return ipv6;
}

}  // namespace shuttle::transport::nvshmem
