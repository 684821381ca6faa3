// Addresses of both families, and the default route in made-up tables.
#include "net/ip.hpp"

#include <gtest/gtest.h>

#include "net/libfabric/fake_sysfs.hpp"

namespace shuttle::test {
namespace {

using transport::IpAddress;

TEST(IpAddress, SurvivesEverySocketThatCanReachIt) {
  const auto through = [](const IpAddress& address, int family) {
    const sockaddr_storage storage = address.for_socket(family, htons(9));
    return IpAddress::of(reinterpret_cast<const sockaddr&>(storage));
  };
  const IpAddress ipv4 = IpAddress::parse("0000:0000:0000:0000:0000:ffff:7f00:0001");
  const IpAddress ipv6 = IpAddress::parse("2001:db8::7");
  EXPECT_EQ(ipv4, IpAddress::loopback());
  EXPECT_TRUE(ipv4.is_ipv4() && ipv6 && !ipv6.is_ipv4());
  EXPECT_EQ(through(ipv4, AF_INET), ipv4);
  EXPECT_EQ(through(ipv4, AF_INET6), ipv4);
  EXPECT_EQ(through(ipv6, AF_INET6), ipv6);
  EXPECT_FALSE(through(ipv6, AF_INET));
  EXPECT_FALSE(IpAddress::parse("none"));
}

TEST(DefaultInterface, IsFoundInEitherFamily) {
  const FakeSysfs folder;
  const auto interface = [&](const std::string& ipv4_route, const std::string& ipv6_routes) {
    std::ofstream(folder.root() / "route") << "Iface\tDestination\tGateway\n" << ipv4_route;
    std::ofstream(folder.root() / "ipv6_route") << ipv6_routes;
    return transport::default_interface(folder.root());
  };
  const auto route = [](const std::string& prefix_length, const std::string& flags_and_name) {
    const std::string zeros(32, '0');
    return zeros + " " + prefix_length + " " + zeros + " 00 " + zeros +
           " 00000400 00000001 00000000 " + flags_and_name + "\n";
  };
  const std::string others = route("40", "00000001 net1") + route("00", "00200200 lo");
  const std::string ipv6 = others + route("00", "00000003 eth0");
  EXPECT_EQ(interface("", others), "");
  EXPECT_EQ(interface("", ipv6), "eth0");
  EXPECT_EQ(interface("eth1\t00000000\t010200C0\n", ipv6), "eth1");
  EXPECT_EQ(interface("v4if0\t00000000\t01ACFEA9\n", ipv6), "eth0");
  EXPECT_EQ(interface("v4if0\t00000000\t01ACFEA9\n", others), "v4if0");
}

}  // namespace
}  // namespace shuttle::test
