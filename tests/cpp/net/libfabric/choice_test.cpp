// Which libfabric provider and NIC a rank chooses, on hosts that the tests describe.
#include "net/libfabric/choice.hpp"

#include <gtest/gtest.h>

#include "common/failure.hpp"
#include "net/libfabric/fake_sysfs.hpp"
#include "net/libfabric/refusal.hpp"

namespace shuttle::test {
namespace {

using transport::Nic;
using transport::libfabric::Addressing;
using transport::libfabric::Offer;
using transport::libfabric::Preferences;
using transport::libfabric::Site;

constexpr const char* kGpu = "0000:81:00.0";

/// Starts as a host with Ethernet alone.
class Choice : public testing::Test {
 protected:
  void add_verbs(bool gpu_memory = true, std::size_t mtu = 4096) {
    sysfs.add_nic("mlx5_0", "pci0000:00/0000:00:01.0/0000:01:00.0", {});
    sysfs.add_nic("mlx5_1", "pci0000:80/0000:80:01.0/0000:82:00.0", {});
    sysfs.add_device(std::string("pci0000:80/0000:80:01.0/") + kGpu, 0);
    site.nics = transport::rdma_nics(sysfs.root());
    site.gpu = kGpu;
    for (const char* nic : {"mlx5_0", "mlx5_1"}) {
      offers.push_back({.provider = "verbs;ofi_rxm", .nic = nic, .mtu = mtu});
      offers.push_back({"verbs;ofi_rxm", nic, Addressing::kIpv4, false, gpu_memory, true, mtu});
    }
  }
  void add_efa() {
    site.nics = {{"rdmap1", Nic::Kind::kEfa, {}}};
    site.gpu = kGpu;
    offers.push_back({"efa", "rdmap1", Addressing::kNative, false, true, true, 8192});
  }

  [[nodiscard]] const Offer& chosen() const {
    return offers[choose(offers, preferences, site).offer];
  }
  [[nodiscard]] std::string route() const { return chosen().provider + " " + chosen().nic; }
  [[nodiscard]] auto refused(std::initializer_list<std::string_view> phrases) const {
    return refuses([&] { choose(offers, preferences, site); }, phrases);
  }

  FakeSysfs sysfs;
  Preferences preferences;
  Site site{.release = {2, 1}, .default_interface = "eth0", .sysfs = sysfs.root()};
  std::vector<Offer> offers{{"shm", "shm", Addressing::kNative},
                            {"sockets", "eth0"},
                            {"tcp", "docker0"},
                            {"tcp", "eth0", Addressing::kLinkLocal},
                            {"tcp", "eth0", Addressing::kIpv6},
                            {"tcp", "eth0"},
                            {"tcp", "eth1"},
                            {"tcp", "ifb0", Addressing::kLinkLocal},
                            {"tcp", "lo", Addressing::kIpv4, true}};
};

TEST_F(Choice, WithoutRdmaOneHostUsesLoopback) {
  site.one_host = true;
  EXPECT_EQ(route(), "tcp lo");
}

TEST_F(Choice, WithoutRdmaSeveralHostsUseTheDefaultRouteAndIpv4) {
  EXPECT_EQ(route(), "tcp eth0");
  EXPECT_EQ(chosen().addressing, Addressing::kIpv4);
}

TEST_F(Choice, SeveralHostsNeverUseLoopback) {
  site.default_interface.clear();
  offers = {offers.back(), {"tcp", "eth1"}};
  EXPECT_EQ(route(), "tcp eth1");
  offers.pop_back();
  EXPECT_TRUE(refused({"only loopback"}));
}

TEST_F(Choice, ANamedInterfaceIsUsedOrMissed) {
  site.one_host = true;
  preferences.tcp_interface = "eth1";
  EXPECT_EQ(route(), "tcp eth1");
  preferences.tcp_interface = "eth7";
  EXPECT_TRUE(refused({"no NIC called eth7", "docker0, eth0, eth1, lo", "set FI_TCP_IFACE"}));
  preferences = {.nic = "eth0"};
  EXPECT_EQ(route(), "tcp eth0");
  preferences = {.nic = "ifb0"};
  EXPECT_TRUE(refused({"no NIC called ifb0", "set SHUTTLE_NIC"}));
}

TEST_F(Choice, OtherProvidersAreUsedOnlyByName) {
  offers.resize(1);
  EXPECT_TRUE(refused({"no provider", "FI_PROVIDER"}));
  preferences.providers = "shm";
  EXPECT_EQ(route(), "shm shm");
}

TEST_F(Choice, TheRdmaNicNearestTheGpuTakesItsMemory) {
  add_verbs();
  site.one_host = true;
  preferences.tcp_interface = "eth0";
  EXPECT_EQ(route(), "verbs;ofi_rxm mlx5_1");
  EXPECT_TRUE(chosen().gpu_memory);
  preferences.nic = "mlx5_0";
  EXPECT_EQ(route(), "verbs;ofi_rxm mlx5_0");
}

TEST_F(Choice, AFrontEndNicLosesHoweverNearItIs) {
  add_verbs();
  site.nics[1].rate = 100;
  EXPECT_EQ(route(), "verbs;ofi_rxm mlx5_0");
  site.nics[1].rate = 800;
  site.nics[1].kind = Nic::Kind::kRoce;
  EXPECT_EQ(route(), "verbs;ofi_rxm mlx5_0");
  EXPECT_EQ(choose(offers, preferences, site).kind, Nic::Kind::kInfiniBand);
  preferences.rdma_nics = {"NCCL_IB_HCA", "^mlx5_0"};
  EXPECT_EQ(choose(offers, preferences, site).kind, Nic::Kind::kRoce);
}

TEST_F(Choice, NcclsListOfNicsHoldsUnlessOneIsNamed) {
  add_verbs();
  preferences.rdma_nics = {"NCCL_IB_HCA", "=mlx5_0:1"};
  EXPECT_EQ(route(), "verbs;ofi_rxm mlx5_0");
  preferences.rdma_nics = {"NCCL_IB_HCA", "ibp"};
  EXPECT_TRUE(refused({"NCCL_IB_HCA=ibp leaves none", "mlx5_0, mlx5_1", "SHUTTLE_NIC"}));
  preferences.nic = "mlx5_1";
  EXPECT_EQ(route(), "verbs;ofi_rxm mlx5_1");
}

TEST_F(Choice, NcclsListOfInterfacesHoldsUnlessOneIsNamed) {
  preferences.interfaces = {"NCCL_SOCKET_IFNAME", "^docker"};
  EXPECT_EQ(route(), "tcp eth0");
  preferences.interfaces = {"NCCL_SOCKET_IFNAME", "=eth1"};
  EXPECT_EQ(route(), "tcp eth1");
  preferences.interfaces = {"NCCL_SOCKET_IFNAME", "bond"};
  EXPECT_TRUE(refused({"NCCL_SOCKET_IFNAME=bond leaves none", "docker0, eth0, eth1"}));
  preferences.tcp_interface = "eth1";
  EXPECT_EQ(route(), "tcp eth1");
}

TEST_F(Choice, NcclsGidIndexPicksAmongTheAddressesOfARoceNic) {
  sysfs.add_nic("mlx5_0", "pci0000:00/0000:00:01.0", {.link_layer = "Ethernet"});
  sysfs.add_gid("mlx5_0", "0", "fe80:0000:0000:0000:0000:0000:0000:0001");
  sysfs.add_gid("mlx5_0", "5", "2001:0db8:0000:0000:0000:0000:0000:0007");
  site.nics = transport::rdma_nics(sysfs.root());
  offers = {{"verbs;ofi_rxm", "mlx5_0"}, {"verbs;ofi_rxm", "mlx5_0", Addressing::kIpv6}};
  offers[1].address = transport::IpAddress::parse("2001:db8::7");
  for (const std::string index : {"", "0", "5", "-1"}) {
    preferences.gid_index = index;
    EXPECT_EQ(chosen().addressing, index == "5" ? Addressing::kIpv6 : Addressing::kIpv4) << index;
  }
}

TEST_F(Choice, AnRdmaNicThatIsNotOfferedDoesNotFallToTcp) {
  site.nics = {{"mlx5_0", Nic::Kind::kRoce, {}}};
  site.gpu = kGpu;
  for (const char* providers : {"", "^psm3", "^psm3,tcp", "verbs"}) {
    preferences = {.providers = providers, .tcp_interface = "eth0"};
    EXPECT_TRUE(refused({"mlx5_0", "verbs provider", "FI_PROVIDER=tcp"})) << providers;
  }
  for (const char* providers : {"tcp", "tcp;ofi_rxm", "verbs,tcp"}) {
    preferences = {.providers = providers};
    EXPECT_EQ(route(), "tcp eth0") << providers;
  }
  preferences = {.nic = "eth1"};
  EXPECT_EQ(route(), "tcp eth1");
}

TEST_F(Choice, AnRdmaNicStagesOnlyIfAskedOrWithoutAGpu) {
  add_verbs(/*gpu_memory=*/false);
  EXPECT_TRUE(refused({"no GPU memory on mlx5_1", "SHUTTLE_HOST_STAGING=1"}));
  preferences.host_staging = true;
  EXPECT_EQ(route(), "verbs;ofi_rxm mlx5_1");
  preferences.host_staging = false;
  site.gpu.clear();
  EXPECT_EQ(route(), "verbs;ofi_rxm mlx5_0");
}

TEST_F(Choice, EfaTakesGpuMemoryOnlyWhereItCanRegisterIt) {
  add_efa();
  site.release = {1, 20};
  EXPECT_EQ(route(), "efa rdmap1");
  site.release = {1, 19};
  EXPECT_TRUE(refused({"1.20", "SHUTTLE_HOST_STAGING=1"}));
}

TEST_F(Choice, GpusOnOneSwitchDivideItsEfaNics) {
  // Two switches. The first has two GPUs and four NICs, and the second one GPU and five.
  const auto place = [](int on_switch, int slot) {
    return concat("pci0000:00/0000:00:0", on_switch, ".0/0000:1", on_switch, ":0", slot, ".0");
  };
  for (int nic = 0; nic < 9; ++nic) {
    const std::string name = concat("rdmap", nic);
    sysfs.add_nic(name, place(nic < 4 ? 0 : 1, nic), {.driver = "efa"});
    for (const bool gpu_memory : {false, true, true})
      offers.push_back({"efa", name, Addressing::kNative, false, gpu_memory});
  }
  for (const std::string& gpu : {place(0, 8), place(1, 0), place(0, 9)}) sysfs.add_device(gpu, 0);
  site.nics = transport::rdma_nics(sysfs.root());
  site.host_gpus = {"0000:10:08.0", "0000:11:00.0", "0000:10:09.0"};
  const auto nics_of = [&](std::size_t rank) {
    site.index_in_host = rank;
    site.gpu = site.host_gpus[rank];
    std::string digits;
    for (const std::size_t offer : choose(offers, preferences, site).stripes) {
      EXPECT_TRUE(offers[offer].gpu_memory);
      digits += offers[offer].nic.back();
    }
    return digits;
  };
  EXPECT_EQ(nics_of(0), "02");
  EXPECT_EQ(nics_of(1), "4567");
  EXPECT_EQ(nics_of(2), "13");
  site.host_gpus.assign(6, "0000:10:08.0");
  EXPECT_EQ(nics_of(5), "1");
  preferences.nic = "rdmap8";
  EXPECT_EQ(nics_of(0), "8");
}

TEST_F(Choice, EagerDeliveryTakesOrderedVerbs) {
  preferences.in_order = true;
  EXPECT_TRUE(refused({"eager", "tcp", "SHUTTLE_EAGER=0"}));
  add_verbs();
  EXPECT_TRUE(chosen().ordered);
  offers.back().ordered = false;
  EXPECT_TRUE(refused({"eager", "relax"}));
  for (Nic& nic : site.nics) nic.kind = Nic::Kind::kOther;
  EXPECT_TRUE(refused({"eager", "InfiniBand or RoCE"}));
}

TEST_F(Choice, EagerDeliveryNeedsAnMtuOfAWholePacket) {
  preferences.in_order = true;
  add_verbs(/*gpu_memory=*/true, /*mtu=*/1024);
  EXPECT_TRUE(refused({"MTU of mlx5_1 is 1024", "raise it to 4096"}));
}

TEST_F(Choice, EagerDeliveryRefusesEfa) {
  preferences.in_order = true;
  add_efa();
  EXPECT_TRUE(refused({"eager", "EFA"}));
}

TEST_F(Choice, AServiceLevelIsRefusedWhereItWouldBeIgnored) {
  preferences.service_level = 3;
  EXPECT_TRUE(refused({"tcp has no service levels", "unset SHUTTLE_SERVICE_LEVEL"}));
  add_verbs();
  EXPECT_TRUE(refused({"verbs", "SHUTTLE_NETWORK=nvshmem"}));
}

TEST_F(Choice, EfaHasTwoServiceLevels) {
  add_efa();
  preferences.service_level = 0;
  EXPECT_FALSE(choose(offers, preferences, site).low_latency_class);
  preferences.service_level = 3;
  EXPECT_TRUE(refused({"service level 3"}));
  preferences.service_level = 8;
  EXPECT_TRUE(choose(offers, preferences, site).low_latency_class);
  site.release = {1, 22};
  EXPECT_TRUE(refused({"2.0 or later"}));
}

}  // namespace
}  // namespace shuttle::test
