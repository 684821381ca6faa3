// The host's side of the NVSHMEM port, on a made-up library, GPU and sysfs.
#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <unistd.h>

#include <array>
#include <barrier>
#include <fstream>
#include <future>
#include <map>
#include <thread>

#include "net/libfabric/refusal.hpp"
#include "net/nvshmem/environment.hpp"
#include "net/nvshmem/ibgda.hpp"
#include "net/nvshmem/ip_family.hpp"
#include "net/nvshmem/library.hpp"
#include "net/nvshmem/state_headers.hpp"
#include "net/nvshmem/step.hpp"

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs while a test changes a variable.
namespace shuttle::test {
namespace {

namespace nvshmem = transport::nvshmem;
using namespace std::chrono_literals;

/// A library of that version, relative to the headers'.
template <int kMajorStep, int kMinorStep>
nvshmem::Library made_up_library() {
  void (*const version)(int*, int*, int*) = [](int* major, int* minor, int* patch) {
    *major = NVSHMEM_VENDOR_MAJOR_VERSION + kMajorStep;
    *minor = NVSHMEM_VENDOR_MINOR_VERSION + kMinorStep;
    *patch = 77;
  };
  return nvshmem::library_of(
      [&](const char* /*name*/) { return reinterpret_cast<void*>(version); });
}

TEST(NvshmemLibrary, OnlyTheMinorReleaseOfTheBuildIsAccepted) {
  const std::string built = concat(NVSHMEM_VENDOR_MAJOR_VERSION, ".", NVSHMEM_VENDOR_MINOR_VERSION);
  EXPECT_EQ((made_up_library<0, 0>().version), built + ".77");
  for (const auto other : {made_up_library<0, 1>, made_up_library<0, -1>, made_up_library<1, 0>}) {
    EXPECT_TRUE(refuses(other, {".77", "only with " + built, "build Shuttle again", "libfabric"}));
  }
}

/// The state of PE 1 of 3, with two queue pairs for each PE, in host memory.
class MadeUpIbgda : public testing::Test {
 protected:
  MadeUpIbgda() {
    state.num_rc_per_pe = 2;
    state.num_devices_initialized = 1;
    state.globalmem.rcs = pairs.data();
    for (const int index : {index_of(0, 0), index_of(0, 1), index_of(2, 0), index_of(2, 1)}) {
      completion_queues.at(index).cqe = entries.at(index).data();
      pairs.at(index).qp_type = NVSHMEMI_IBGDA_DEVICE_QP_TYPE_RC;
      pairs.at(index).tx_wq.nwqes = 2048;
      pairs.at(index).tx_wq.cq = &completion_queues.at(index);
    }
  }

  /// As in NVSHMEM's `ibgda_get_rc`.
  static int index_of(int pe, int nth) {
    return NVSHMEM_VENDOR_MINOR_VERSION == 4 ? pe * 2 + nth : nth * 3 + pe;
  }

  std::vector<nvshmem::QueuePair> find() {
    const nvshmem::DeviceReader reader{
        [&](const char* /*name*/) -> void* { return &state; },
        [](void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }};
    return nvshmem::find_queue_pairs(reader, 1, 3);
  }

  nvshmemi_ibgda_device_state_t state{};
  std::vector<nvshmemi_ibgda_device_qp_t> pairs = std::vector<nvshmemi_ibgda_device_qp_t>(6);
  std::vector<nvshmemi_ibgda_device_cq_t> completion_queues =
      std::vector<nvshmemi_ibgda_device_cq_t>(6);
  std::array<std::array<std::uint64_t, 8>, 6> entries{};
};

TEST_F(MadeUpIbgda, TheQueuePairsOfTheOtherPesAreListedInTheirOrder) {
  const auto found = find();
  ASSERT_EQ(found.size(), 4U);
  for (int i = 0; i < 4; ++i) {
    const int index = index_of(i / 2 * 2, i % 2);
    EXPECT_EQ(&found[i].completion->word, &entries.at(index).back());
    EXPECT_EQ(&found[i].reserved->word, &pairs.at(index).mvars.tx_wq.resv_head);
    EXPECT_EQ(&found[i].submitted->word, &pairs.at(index).mvars.tx_wq.ready_head);
    EXPECT_EQ(found[i].depth, 2048U);
  }
}

TEST_F(MadeUpIbgda, NoneAreListedUnlessEveryPeerHasReliableConnections) {
  pairs.at(index_of(2, 1)).tx_wq.cq = nullptr;
  EXPECT_TRUE(find().empty());
  state.num_rc_per_pe = 0;
  EXPECT_TRUE(find().empty());
}

bool made_up_gids_are_ipv6_only(const std::vector<std::string>& gids) {
  const auto sysfs = std::filesystem::path(testing::TempDir()) / concat("gids-", ::getpid());
  const auto folder = sysfs / "class/infiniband/mlx5_0/ports/1/gids";
  std::filesystem::create_directories(folder);
  for (std::size_t i = 0; i < gids.size(); ++i)
    std::ofstream(folder / concat(i)) << gids[i] << '\n';
  const bool found = nvshmem::gids_are_ipv6_only("mlx5_0", sysfs);
  std::filesystem::remove_all(sysfs);
  return found;
}

TEST(NvshmemIpFamily, OfANicIsThatOfItsRoutableGids) {
  const std::string link_local = "fe80:0000:0000:0000:0e42:a1ff:fe00:0001";
  const std::string unused = "0000:0000:0000:0000:0000:0000:0000:0000";
  const std::string ipv4 = "0000:0000:0000:0000:0000:ffff:c000:0201";
  const std::string ipv6 = "2001:0db8:0000:0000:0000:0000:0000:0001";
  EXPECT_TRUE(made_up_gids_are_ipv6_only({link_local, ipv6, unused, ""}));
  EXPECT_FALSE(made_up_gids_are_ipv6_only({link_local, ipv6, ipv4}));
  EXPECT_FALSE(made_up_gids_are_ipv6_only({link_local, unused}));
  EXPECT_FALSE(nvshmem::gids_are_ipv6_only("absent0"));
}

TEST(NvshmemIpFamily, OfAHostIsThatOfItsInterfacesThatAreUp) {
  sockaddr_in ipv4{};
  ipv4.sin_family = AF_INET;
  sockaddr_in6 ipv6{};
  ipv6.sin6_family = AF_INET6;
  ASSERT_EQ(::inet_pton(AF_INET6, "2001:db8::1", &ipv6.sin6_addr), 1);
  ifaddrs first{};
  ifaddrs second{};
  first.ifa_next = &second;
  first.ifa_flags = IFF_UP;
  first.ifa_addr = reinterpret_cast<sockaddr*>(&ipv6);
  second.ifa_addr = reinterpret_cast<sockaddr*>(&ipv4);
  EXPECT_TRUE(nvshmem::interfaces_are_ipv6_only(&first));
  second.ifa_flags = IFF_UP | IFF_LOOPBACK;
  EXPECT_TRUE(nvshmem::interfaces_are_ipv6_only(&first));
  second.ifa_flags = IFF_UP;
  EXPECT_FALSE(nvshmem::interfaces_are_ipv6_only(&first));
}

class NvshmemSettings : public testing::Test {
 protected:
  NvshmemSettings() {
    plan.ranks = 32;
    plan.ranks_per_pe = 1;
    plan.rdma = true;
    for (const char* name : {"NCCL_IB_ADDR_FAMILY", "NCCL_SOCKET_FAMILY", "NCCL_IB_GID_INDEX"})
      set(name, "");
  }
  void TearDown() override {
    for (const auto& [name, value] : before_) {
      std::ignore = value ? ::setenv(name.c_str(), value->c_str(), 1) : ::unsetenv(name.c_str());
    }
  }

  void set(const char* name, const char* value) {
    before_.emplace(name, nvshmem::variable(name));
    ::setenv(name, value, 1);
  }
  /// What NVSHMEM sees as it starts.
  std::string seen(const char* name) const {
    const nvshmem::Settings settings(plan);
    return nvshmem::variable(name).value_or("unset");
  }

  nvshmem::Plan plan{};

 private:
  std::map<std::string, std::optional<std::string>> before_;
};

TEST_F(NvshmemSettings, NameIpv6WhereThereIsNoIpv4) {
  EXPECT_EQ(seen("NVSHMEM_IB_ADDR_FAMILY"), "unset");
  plan.ipv6_gids = true;
  EXPECT_EQ(seen("NVSHMEM_IB_ADDR_FAMILY"), "AF_INET6");
  EXPECT_EQ(seen("NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY"), "unset");
  plan.ipv6_hosts = true;
  EXPECT_EQ(seen("NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY"), "AF_INET6");
}

TEST_F(NvshmemSettings, FollowNcclsUnlessTheUserHasSetNvshmemsOwn) {
  set("NCCL_IB_TC", "106");
  set("NCCL_SOCKET_IFNAME", "=eth1");
  set("NCCL_IB_GID_INDEX", "-1");
  EXPECT_EQ(seen("NVSHMEM_IB_TRAFFIC_CLASS"), "106");
  EXPECT_EQ(seen("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"), "=eth1");
  EXPECT_EQ(seen("NVSHMEM_IB_GID_INDEX"), "unset");
  set("NCCL_IB_GID_INDEX", "3");
  EXPECT_EQ(seen("NVSHMEM_IB_GID_INDEX"), "3");
  set("NVSHMEM_IB_GID_INDEX", "5");
  EXPECT_EQ(seen("NVSHMEM_IB_GID_INDEX"), "5");
  EXPECT_FALSE(nvshmem::variable("NVSHMEM_IB_TRAFFIC_CLASS"));
}

TEST_F(NvshmemSettings, MakeQueuesDeeperUnlessThereAreVeryMany) {
  EXPECT_EQ(seen("NVSHMEM_QP_DEPTH"), "4096");
  plan.ranks = 1024;
  EXPECT_EQ(seen("NVSHMEM_QP_DEPTH"), "1024");
}

/// Two ranks as threads. Returns what each was told, after "hung: " if it was PortHung.
std::array<std::string, 2> step_of_two(std::chrono::nanoseconds limit,
                                       const std::array<std::function<void()>, 2>& work) {
  std::array<std::byte, 2 * transport::Bootstrap::kRecordBytes> records{};
  std::barrier both(2);
  const auto run = [&](int rank) -> std::string {
    const transport::AllGather all_gather = [&](auto mine, auto all) {
      std::ranges::copy(mine, records.begin() + rank * mine.size());
      both.arrive_and_wait();
      std::ranges::copy(records, all.begin());
      both.arrive_and_wait();
    };
    try {
      nvshmem::run_step({rank, 2, all_gather}, "start", limit, work.at(rank), 5ms);
    } catch (const transport::PortHung& failure) {
      return concat("hung: ", failure.culprit());
    } catch (const transport::StartupFailure& failure) {
      return concat(failure.culprit(), ": ", failure.what());
    }
    return "ended";
  };
  auto second = std::async(std::launch::async, run, 1);
  return {run(0), second.get()};
}

TEST(NvshmemStep, EndsAlikeOnAllRanksIfOneIsSlowOrFailsOrHangs) {
  const auto twice = [](const std::string& text) { return std::array{text, text}; };
  std::promise<void> release;
  const auto hang = [released = release.get_future().share()] { released.wait(); };
  const auto slow = [] { std::this_thread::sleep_for(30ms); };
  const auto fail = [] { throw std::runtime_error("no GID"); };
  EXPECT_EQ(step_of_two(1h, {[] {}, slow}), twice("ended"));
  EXPECT_EQ(step_of_two(1h, {[] {}, fail}), twice("1: no GID"));
  EXPECT_EQ(step_of_two(1h, {hang, fail}), twice("hung: 1"));
  EXPECT_EQ(step_of_two(20ms, {hang, hang}), twice("hung: 0"));
  release.set_value();
}

}  // namespace
}  // namespace shuttle::test
// NOLINTEND(concurrency-mt-unsafe)
