// Finding a host's RDMA NICs, and the one nearest a GPU, in a fake sysfs.
#include "net/nics.hpp"

#include <gtest/gtest.h>

#include "net/libfabric/fake_sysfs.hpp"

namespace shuttle::test {
namespace {

using transport::Nic;
using transport::rdma_nics;

std::string nearest(const FakeSysfs& sysfs, const std::string& gpu, int local_rank = 0) {
  return transport::nearest_nic(rdma_nics(sysfs.root()), gpu, local_rank, sysfs.root()).name;
}

TEST(Nics, AHostWithoutRdmaHasNone) { EXPECT_TRUE(rdma_nics(FakeSysfs().root()).empty()); }

TEST(Nics, ActiveOnesAreListedByNameWithTheirKinds) {
  const FakeSysfs sysfs;
  sysfs.add_nic("rdmap1", "pci0000:00/0000:00:01.0",
                {.link_layer = "Unknown", .node_type = "7: unspecified", .driver = "efa"});
  sysfs.add_nic("mlx5_2", "pci0000:00/0000:00:02.0", {.state = "1: DOWN"});
  sysfs.add_nic("mlx5_1", "pci0000:00/0000:00:03.0", {.link_layer = "Ethernet"});
  sysfs.add_nic("mlx5_0", "pci0000:00/0000:00:04.0", {});
  sysfs.add_nic("cxgb4_0", "pci0000:00/0000:00:05.0",
                {.link_layer = "Ethernet", .node_type = "4: RNIC", .driver = "cxgb4"});

  std::vector<std::pair<std::string, Nic::Kind>> found;
  for (const Nic& nic : rdma_nics(sysfs.root())) found.emplace_back(nic.name, nic.kind);
  const decltype(found) expected{{"cxgb4_0", Nic::Kind::kOther},
                                 {"mlx5_0", Nic::Kind::kInfiniBand},
                                 {"mlx5_1", Nic::Kind::kRoce},
                                 {"rdmap1", Nic::Kind::kEfa}};
  EXPECT_EQ(found, expected);
  // One that is down must still keep a job from falling to tcp unasked.
  EXPECT_EQ(transport::installed_rdma_nics(sysfs.root()).back().name, "mlx5_2");
}

std::string names_of(const std::vector<Nic>& nics) {
  std::string names;
  for (const Nic& nic : nics) names += (names.empty() ? "" : " ") + nic.name;
  return names;
}

TEST(Nics, OnlyThoseThatOpenAndThatNcclsListAdmitsAreUsable) {
  const FakeSysfs sysfs;
  sysfs.add_nic("mlx5_0", "pci0000:00/0000:00:01.0", {.has_device = false});
  sysfs.add_nic("mlx5_1", "pci0000:00/0000:00:02.0", {});
  sysfs.add_nic("mlx5_10", "pci0000:00/0000:00:03.0", {});
  sysfs.add_nic("mlx5_2", "pci0000:00/0000:00:04.0", {});
  const std::vector<std::pair<const char*, const char*>> lists{{"", "mlx5_1 mlx5_10 mlx5_2"},
                                                               {"^,", "mlx5_1 mlx5_10 mlx5_2"},
                                                               {"mlx5_1", "mlx5_1 mlx5_10"},
                                                               {"=mlx5_0,mlx5_1,", "mlx5_1"},
                                                               {"^mlx5_1", "mlx5_2"},
                                                               {"^=mlx5_1", "mlx5_10 mlx5_2"},
                                                               {"=mlx5_1:2,mlx5_2:1:0", "mlx5_2"},
                                                               {"=mlx5", ""}};
  for (const auto& [list, names] : lists)
    EXPECT_EQ(names_of(usable_nics(rdma_nics(sysfs.root()), {"LIST", list})), names) << list;

  sysfs.add_nic("rdmap1", "pci0000:00/0000:00:05.0", {.driver = "efa"});
  EXPECT_EQ(names_of(usable_nics(rdma_nics(sysfs.root()), {"LIST", "=mlx5"})), "rdmap1");
}

TEST(Nics, TheLinkLayerCountsBeforeTheRate) {
  const FakeSysfs sysfs;
  const auto fastest = [&] { return names_of(fastest_nics(rdma_nics(sysfs.root()))); };
  EXPECT_EQ(fastest(), "");
  sysfs.add_nic("mlx5_0", "pci0000:00/0000:00:01.0", {.link_layer = "Ethernet"});
  sysfs.add_nic("mlx5_1", "pci0000:00/0000:00:02.0", {.rate = "56 Gb/sec (4X FDR)"});
  EXPECT_EQ(fastest(), "mlx5_1");
  sysfs.add_nic("mlx5_2", "pci0000:00/0000:00:03.0", {.rate = "200 Gb/sec (4X HDR)"});
  sysfs.add_nic("mlx5_3", "pci0000:00/0000:00:04.0", {.rate = "200 Gb/sec (2X NDR)"});
  EXPECT_EQ(fastest(), "mlx5_2 mlx5_3");
}

TEST(Nics, ManyOnRoceBeatAFewInfiniBandPortsForStorageOrManagement) {
  const FakeSysfs sysfs;
  const auto add = [&](int i, const auto& port) {
    sysfs.add_nic("mlx5_" + std::to_string(i),
                  "pci0000:00/0000:00:" + std::to_string(10 + i) + ".0", port);
  };
  for (int i = 0; i < 8; ++i) add(i, FakeSysfs::Adapter{.link_layer = "Ethernet"});
  for (int i = 8; i < 12; ++i) {
    add(i, FakeSysfs::Adapter{.rate = "100 Gb/sec (2X HDR)"});
    EXPECT_EQ(names_of(fastest_nics(rdma_nics(sysfs.root()))),
              "mlx5_0 mlx5_1 mlx5_2 mlx5_3 mlx5_4 mlx5_5 mlx5_6 mlx5_7");
  }
}

TEST(Nics, OneOnTheGpusSwitchBeatsOneOnItsRootComplex) {
  const FakeSysfs sysfs;
  sysfs.add_nic("mlx5_0", "pci0000:00/0000:00:02.0/0000:09:00.0", {});
  sysfs.add_nic("mlx5_1", "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:04:00.0", {});
  sysfs.add_nic("mlx5_2", "pci0000:80/0000:80:01.0/0000:81:00.0", {});
  sysfs.add_device("pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0/0000:03:00.0", 0);
  sysfs.add_device("pci0000:80/0000:80:02.0/0000:8a:00.0", 0);

  for (int local_rank = 0; local_rank < 3; ++local_rank) {
    EXPECT_EQ(nearest(sysfs, "0000:03:00.0", local_rank), "mlx5_1");
    EXPECT_EQ(nearest(sysfs, "0000:8A:00.0", local_rank), "mlx5_2");
  }
}

TEST(Nics, AcrossRootComplexesTheNumaNodeDecides) {
  const FakeSysfs sysfs;
  sysfs.add_nic("mlx5_0", "pci0000:10/0000:10:00.0", {.numa_node = 0});
  sysfs.add_nic("mlx5_1", "pci0000:90/0000:90:00.0", {.numa_node = 1});
  sysfs.add_device("pci0000:a0/0000:a0:00.0", 1);

  EXPECT_EQ(nearest(sysfs, "0000:a0:00.0"), "mlx5_1");
}

TEST(Nics, RanksTakeEquallyNearOnesInTurn) {
  const FakeSysfs sysfs;
  sysfs.add_nic("mlx5_0", "pci0000:80/0000:80:00.0", {});
  sysfs.add_nic("mlx5_1", "pci0000:00/0000:00:01.0/0000:01:01.0", {});
  sysfs.add_nic("mlx5_2", "pci0000:00/0000:00:01.0/0000:01:02.0", {});
  sysfs.add_device("pci0000:00/0000:00:01.0/0000:01:03.0", 0);

  EXPECT_EQ(nearest(sysfs, "0000:01:03.0", 2), "mlx5_1");
  EXPECT_EQ(nearest(sysfs, "0000:01:03.0", 3), "mlx5_2");
  for (const char* unplaced : {"", "0000:ff:00.0"}) {
    EXPECT_EQ(nearest(sysfs, unplaced, 0), "mlx5_0");
    EXPECT_EQ(nearest(sysfs, unplaced, 2), "mlx5_2");
    EXPECT_EQ(nearest(sysfs, unplaced, 4), "mlx5_1");
  }
}

}  // namespace
}  // namespace shuttle::test
