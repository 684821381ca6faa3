// Which ranks make a node, and where their memory lies, on made-up hosts and GPUs.
#include <gtest/gtest.h>

#include <algorithm>
#include <barrier>
#include <string>
#include <thread>
#include <vector>

#include "memory/host_memory.hpp"
#include "runtime/setup/node_memory.hpp"
#include "runtime/setup/nodes.hpp"

namespace shuttle::transport {
namespace {

/// Runs `body` on ranks that are threads. All must return the same words, or throw them.
template <typename Body>
std::string outcome_on_ranks(int ranks, Body body) {
  std::barrier barrier(ranks);
  std::vector<std::span<const std::byte>> parts(ranks);
  std::vector<std::string> outcomes(ranks);
  const auto run = [&](int rank) {
    const AllGather all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
      parts[rank] = mine;
      barrier.arrive_and_wait();
      auto next = all.begin();
      for (const auto part : parts) next = std::ranges::copy(part, next).out;
      barrier.arrive_and_wait();
    };
    try {
      outcomes[rank] = body(Bootstrap(rank, ranks, all_gather));
    } catch (const StartupFailure& failure) {
      outcomes[rank] = concat("error on rank ", failure.culprit(), ": ", failure.what());
    }
  };
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads[rank] = std::jthread(run, rank);
  threads.clear();
  EXPECT_EQ(std::ranges::count(outcomes, outcomes[0]), ranks);
  return outcomes[0];
}

TEST(Clique, IsOnlyThatOfAGpuWhichHasJoinedACluster) {
  Clique joined{.id = 9};
  joined.cluster.fill(7);
  EXPECT_EQ(find_clique("3 0 7 9", SHUTTLE_FAKE_NVML), joined);
  EXPECT_FALSE(find_clique("3 0 0 9", SHUTTLE_FAKE_NVML)) << "a UUID of zeros";
  EXPECT_FALSE(find_clique("2 0 7 9", SHUTTLE_FAKE_NVML)) << "still joining";
  EXPECT_FALSE(find_clique("3 999 7 9", SHUTTLE_FAKE_NVML)) << "failed to join";
  EXPECT_FALSE(find_clique("no fabric", SHUTTLE_FAKE_NVML));
  EXPECT_FALSE(find_clique("3 0 7 9", "libm.so.6")) << "without NVML's functions";
  EXPECT_FALSE(find_clique("3 0 7 9", "/no/such/library"));
}

/// Each letter is a host of `per_host` ranks. It names their cluster, and its case their clique
/// there. A host of '-' is in none.
std::string nodes_of(const std::string& hosts, int per_host, int wanted = 0) {
  return outcome_on_ranks(
      static_cast<int>(hosts.size()) * per_host, [&](const Bootstrap& bootstrap) {
        const int host = bootstrap.rank() / per_host;
        const int letter = static_cast<unsigned char>(hosts[host]);
        const std::string gpu = concat("3 0 ", letter == '-' ? 0 : letter % 32, " ", letter / 32);
        const runtime::Nodes nodes = runtime::find_nodes(
            bootstrap, wanted, [&] { return find_clique(gpu.c_str(), SHUTTLE_FAKE_NVML); },
            {.network = static_cast<std::uint64_t>(host)});
        return concat(nodes.size, nodes.span_hosts ? " by fabric" : "");
      });
}

TEST(Nodes, AreTheCliques) {
  EXPECT_EQ(nodes_of(std::string(18, 'a'), 4), "72 by fabric");
  EXPECT_EQ(nodes_of("aabb", 2), "4 by fabric");
  EXPECT_EQ(nodes_of("aaAA", 2), "4 by fabric");
}

TEST(Nodes, AreEqualPartsOfCliquesThatAreUnequalOrTooLarge) {
  EXPECT_EQ(nodes_of("aaaabb", 2), "4 by fabric");
  EXPECT_EQ(nodes_of(std::string(20, 'a'), 4), "40 by fabric");
}

TEST(Nodes, AreTheHostsWhereCliquesJoinNoMore) {
  for (const char* hosts : {"a", "--", "aa--", "ab", "abab", "aaab"})
    EXPECT_EQ(nodes_of(hosts, 2), "2") << hosts;
}

TEST(Nodes, OfAGivenSizeUseTheFabricOnlyWithinAClique) {
  EXPECT_EQ(nodes_of("aaaa", 2, 4), "4 by fabric");
  EXPECT_EQ(nodes_of("aaaa", 2, 2), "2");
  EXPECT_EQ(nodes_of("aabb", 2, 8), "8");  // Which then cannot share memory.
}

TEST(Nodes, OfOneHostNeedNoNvml) {
  const auto find = [](const Bootstrap& bootstrap) {
    const auto never = []() -> std::optional<Clique> { throw Failure("asked", "do not"); };
    return concat(runtime::find_nodes(bootstrap, 0, never).size);
  };
  EXPECT_EQ(outcome_on_ranks(2, find), "2");
}

/// A GPU's memory. GPU 0 stands for the CPU.
class MadeUpGpu final : public MemorySystem {
 public:
  enum class Peers : std::uint8_t { kReached, kUnreachable, kTooLarge };

  MadeUpGpu(int number, Peers peers) : number_(static_cast<std::uint8_t>(number)), peers_(peers) {}

  [[nodiscard]] DeviceId device() const override { return {number_}; }
  [[nodiscard]] bool has_fabric() const override { return false; }
  Region create(std::size_t bytes, std::size_t cleared, Sharing sharing, Grant& grant) override {
    return host_.create(bytes, cleared, sharing, grant);
  }
  Region attach(const Grant& grant, std::size_t bytes, Sharing sharing) override {
    borrow({});
    return host_.attach(grant, bytes, sharing);
  }
  void borrow(const Region& /*region*/) override {
    if (peers_ == Peers::kUnreachable) throw Unreachable({"no access", "buy a bridge"});
    if (peers_ == Peers::kTooLarge) throw Failure("out of memory", "free some");
  }

 private:
  std::uint8_t number_;
  Peers peers_;
  HostMemory host_;
};

/// Two nodes of two, in which only `odd_rank` has such `peers`. With `first_gpu` 0, rank 0 has no
/// GPU, and its node trades descriptors as processes do.
std::string memory_of(MadeUpGpu::Peers peers, int odd_rank, int first_gpu, bool fabric = false) {
  return outcome_on_ranks(4, [&](const Bootstrap& bootstrap) {
    const int rank = bootstrap.rank();
    MadeUpGpu device(first_gpu + rank, rank == odd_rank ? peers : MadeUpGpu::Peers::kReached);
    MadeUpGpu host(first_gpu + rank, MadeUpGpu::Peers::kReached);
    const runtime::NodeMemory memory = runtime::share_node_memory(
        bootstrap, device, host, {4096, 4096, 8192, fabric, std::chrono::seconds(10), 2}, 4096,
        true);
    const std::vector<Region>& segments = memory.mapping.segments;
    bootstrap.run([&] { *segments[rank % 2].data() = static_cast<std::byte>(rank + 1); });
    EXPECT_EQ(std::to_integer<int>(*segments[1 - rank % 2].data()), (rank ^ 1) + 1);
    return concat("heap of ", memory.mapping.heaps[rank % 2].bytes, ". ", memory.obstacle);
  });
}

TEST(NodeMemory, IsOnTheHostInEveryNodeIfOneRankCannotReachAPeer) {
  using enum MadeUpGpu::Peers;
  for (const int first_gpu : {0, 1}) {
    EXPECT_EQ(memory_of(kReached, 1, first_gpu), "heap of 8192. ");
    EXPECT_EQ(memory_of(kUnreachable, 1, first_gpu),
              "heap of 0. rank 1: sharing memory with rank 0: no access; buy a bridge");
  }
}

TEST(NodeMemory, HasNoFallBackForOtherFailuresOrAcrossHosts) {
  using enum MadeUpGpu::Peers;
  EXPECT_EQ(memory_of(kTooLarge, 3, 1),
            "error on rank 3: sharing memory with rank 2: out of memory; free some");
  EXPECT_EQ(memory_of(kUnreachable, 3, 1, /*fabric=*/true),
            "error on rank 3: sharing memory with rank 2: no access; buy a bridge");
}

}  // namespace
}  // namespace shuttle::transport
