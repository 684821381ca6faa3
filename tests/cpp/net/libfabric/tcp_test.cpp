// The installed libfabric, with its tcp provider on loopback.
#include <gtest/gtest.h>

#include <barrier>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "net/libfabric/carriers.hpp"
#include "net/libfabric/catalogue.hpp"
#include "net/libfabric/choice.hpp"
#include "net/libfabric/port.hpp"
#include "net/libfabric/refusal.hpp"

namespace shuttle::test {
namespace {

using transport::PortRequest;
using transport::libfabric::Library;

constexpr std::int64_t kHalf = Carriers::kRdmaBytes / 2;

Library load_for_loopback() {
  // NOLINTBEGIN(concurrency-mt-unsafe): no rank runs yet.
  ::setenv("FI_PROVIDER", "tcp", /*replace=*/1);
  ::setenv("FI_TCP_IFACE", "lo", /*replace=*/1);
  // NOLINTEND(concurrency-mt-unsafe)
  return Library::load();
}

TEST(Loading, AMissingLibrarySaysWhatToInstall) {
  EXPECT_TRUE(refuses([] { Library::load("libfabric-absent.so.1"); },
                      {"libfabric-absent.so.1", "install libfabric 1.17 or later"}));
  EXPECT_TRUE(refuses([] { Library::load("libm.so.6"); }, {"lacks fi_version", "install"}));
}

TEST(Loading, LeavesSignalHandlersAlone) {
  const auto keeps_handler = [] {
    std::signal(SIGINT, SIG_IGN);
    load_for_loopback();
    std::_Exit(std::signal(SIGINT, SIG_DFL) == SIG_IGN ? 0 : 1);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, which has yet to load it.
  EXPECT_EXIT(keeps_handler(), testing::ExitedWithCode(0), "");
}

class Tcp : public testing::Test {
 protected:
  Carriers open(const std::vector<std::vector<int>>& peers) {
    const auto choice = choose(catalogue.offers(), {.providers = "tcp", .nic = "lo"}, {});
    return {library, catalogue.info(choice.offer), peers};
  }

  Library library = load_for_loopback();
  transport::libfabric::Catalogue catalogue{library, {}};
};

TEST_F(Tcp, IsNeverOfferedGpuMemory) {
  const transport::libfabric::Catalogue all(library, {.gpu_memory = true, .ordered = true});
  ASSERT_FALSE(all.offers().empty());
  for (const auto& offer : all.offers()) EXPECT_TRUE(offer.loopback && !offer.gpu_memory);
}

TEST_F(Tcp, WritesAreExact) { open({{1}, {0}}).expect_exact_writes(); }

TEST_F(Tcp, KeysAreRandom) {
  Carriers ranks = open({{1}, {0}});
  EXPECT_NE(ranks[0].carrier->endpoint().contact().key, ranks[1].carrier->endpoint().contact().key);
}

TEST_F(Tcp, AWriteIsDeliveredOnlyOnceItHasLanded) {
  Carriers ranks = open({{1}, {0}});
  auto& events = ranks[0].events;
  ASSERT_TRUE(ranks.start(0, {1, 0, 0, 0, {}}, 0));
  ASSERT_TRUE(ranks.progress_until([&] { return events.delivered.size() == 1; }));

  const protocol::Put put{1, 64, 0, kHalf, {}};
  ASSERT_TRUE(ranks[0].carrier->start(put, 1, false));
  for (int i = 0; i < 1000; ++i) ranks[0].carrier->progress(events);
  EXPECT_EQ(events.delivered.size(), 1U);
  ASSERT_TRUE(ranks.progress_until([&] { return events.delivered.size() == 2; }));
  EXPECT_TRUE(ranks.has_landed(0, put));
}

TEST_F(Tcp, ClosingWithWritesUnderWayIsQuickAndLosesOnlyThatPeer) {
  Carriers ranks = open({{1, 2}, {0}, {0}});
  auto& events = ranks[0].events;
  ASSERT_TRUE(ranks.start(0, {1, 0, 0, 0, {}}, 0));
  ASSERT_TRUE(ranks.progress_until([&] { return events.delivered.size() == 1; }));
  for (int id = 1; id <= 16; ++id) {
    ASSERT_TRUE(ranks[0].carrier->start({1, kHalf, 0, kHalf, {}}, id, false));
    ASSERT_TRUE(ranks[1].carrier->start({0, kHalf, 0, kHalf, {}}, id, false));
  }

  const auto before = std::chrono::steady_clock::now();
  ranks[1].carrier.reset();
  EXPECT_LT(std::chrono::steady_clock::now() - before, std::chrono::seconds(2));

  ASSERT_TRUE(ranks.start(0, {2, 16, 0, kHalf, {}}, 99));
  ASSERT_TRUE(ranks.progress_until(
      [&] { return !events.losses.empty() && events.delivered.back() == 99; }));
  EXPECT_EQ(events.delivered.size(), 2U);
  for (const auto& loss : events.losses) EXPECT_EQ(loss.peer, 1);
}

/// Two nodes of two ranks, as threads.
class Opening : public testing::Test {
 protected:
  static constexpr int kRanks = 4;

  template <typename Body>
  void on_each_rank(Body body) {
    std::vector<std::jthread> threads;
    threads.reserve(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) {
      threads.emplace_back([&, rank] {
        const transport::AllGather all_gather = [&](auto mine, auto all) {
          records_[rank] = mine;
          barrier_.arrive_and_wait();
          for (int peer = 0; peer < kRanks; ++peer) {
            std::ranges::copy(records_[peer], all.begin() + peer * mine.size());
          }
          barrier_.arrive_and_wait();
        };
        PortRequest request{};
        request.topology = {.rank = rank, .ranks = kRanks, .node_size = 2};
        request.all_pairs = true;
        request.rdma_bytes = 1 << 16;
        request.signals = 4;
        request.nic = "lo";
        request.timeout = std::chrono::seconds(20);
        body(transport::Bootstrap(rank, kRanks, all_gather), request);
      });
    }
  }

 private:
  Library library_ = load_for_loopback();
  std::barrier<> barrier_{kRanks};
  std::array<std::span<const std::byte>, kRanks> records_;
};

TEST_F(Opening, GivesAPortThatNamesItsProviderAndNic) {
  on_each_rank([](const transport::Bootstrap& bootstrap, const PortRequest& request) {
    const transport::Port port = transport::libfabric::open(bootstrap, request);
    EXPECT_TRUE(port.description == "libfabric (tcp on lo)" ||
                port.description == "libfabric (tcp;ofi_rxm on lo)")
        << port.description;
    EXPECT_EQ(port.rdma_buffers.size(), 2U);
    EXPECT_GE(port.bytes, request.rdma_bytes);
    EXPECT_EQ(port.view.signal_order, protocol::SignalOrder::kAlways);
  });
}

TEST_F(Opening, OneRanksMissingNicIsAnErrorOnAll) {
  on_each_rank([](const transport::Bootstrap& bootstrap, PortRequest request) {
    if (bootstrap.rank() == 2) request.nic = "absent0";
    EXPECT_TRUE(refuses([&] { transport::libfabric::open(bootstrap, request); },
                        {"absent0", "SHUTTLE_NIC"}));
  });
}

TEST_F(Opening, RefusesWhatTcpCannotDo) {
  on_each_rank([](const transport::Bootstrap& bootstrap, PortRequest request) {
    request.in_order = true;
    EXPECT_TRUE(refuses([&] { transport::libfabric::open(bootstrap, request); }, {"eager", "tcp"}));
    request.in_order = false;
    request.service_level = 1;
    EXPECT_TRUE(
        refuses([&] { transport::libfabric::open(bootstrap, request); }, {"no service levels"}));
  });
}

}  // namespace
}  // namespace shuttle::test
