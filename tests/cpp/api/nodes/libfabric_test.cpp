// What a real provider must bear. These run over tcp, and under `make test-verbs` over verbs.
#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <new>

#include "support/cluster.hpp"
#include "support/low_latency_calls.hpp"

namespace shuttle::test {
namespace {

class Provider : public testing::Test {
 protected:
  void SetUp() override {
    if (on_gpu()) GTEST_SKIP() << "ranks close or fork, which one CUDA context does not allow";
    if (kSanitized) GTEST_SKIP() << "libfabric is slow to set up its buffers under a sanitizer";
  }
};

/// An all-gather between this process and a child of it.
class ForkedPair {
 public:
  ForkedPair() {
    pthread_barrierattr_t shared;
    ::pthread_barrierattr_init(&shared);
    ::pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    ::pthread_barrier_init(&page_->barrier, &shared, 2);
  }
  ForkedPair(const ForkedPair&) = delete;
  ForkedPair& operator=(const ForkedPair&) = delete;
  ~ForkedPair() { ::munmap(page_, sizeof(Page)); }

  void meet() const { ::pthread_barrier_wait(&page_->barrier); }
  [[nodiscard]] AllGather all_gather(int rank) const {
    return [this, rank](auto mine, auto all) {
      std::ranges::copy(mine, &page_->records.at(rank * mine.size()));
      meet();
      std::copy_n(page_->records.begin(), all.size(), all.begin());
      meet();
    };
  }

 private:
  struct Page {
    pthread_barrier_t barrier;
    std::array<std::byte, 2048> records;
  };

  Page* page_ = static_cast<Page*>(
      ::mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
};

/// It comes first, since verbs does not survive a fork once it has been used.
TEST_F(Provider, AKilledRankIsNamedLongBeforeTheTimeout) {
  const ScopedCluster scope({.nodes = 2, .node_size = 1, .link = Link::kTcp});
  const RoundCase reference({.tokens = {6, 9}, .ranks_per_node = 1});
  const Options options = test_options();
  const ForkedPair pair;
  const pid_t child = ::fork();
  ASSERT_GE(child, 0);
  if (child == 0) ::prctl(PR_SET_PDEATHSIG, SIGKILL);

  const int index = child == 0 ? 1 : 0;
  run_alone(index, [&](Rank& rank) {
    rank.connect(2, pair.all_gather(index), options);
    Round round = Round::prepare(rank, reference);
    round.run_and_verify();
    pair.meet();
    if (child == 0) std::ignore = ::raise(SIGKILL);
    const auto start = std::chrono::steady_clock::now();
    expect_error({ErrorCode::kTimeout, 1, {"rank 1 has died"}}, [&] { round.plan.run(); });
    EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::seconds(10));
  });
  if (child == 0) ::_exit(EXIT_FAILURE);
  int status = 0;
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) << status;
}

TEST_F(Provider, BothModesAreExactOnAMeshAndOnRails) {
  // Enough for many chunks of a ring, and for writes of many packets.
  const RoutingSpec routing{.tokens = {90, 0, 120, 33}, .topk = 4, .ranks_per_node = 2};
  const RoundCase throughput(routing, {.hidden = 2048}, {.hidden = 2048});
  const LowLatencyCase decode({.tokens = {16, 9, 0, 5}, .topk = 4, .ranks_per_node = 2},
                              {.hidden = 2048}, {.hidden = 2048});
  for (const Topology topology : {Topology::kMesh, Topology::kRails}) {
    const ScopedCluster scope({2, 2, topology, Link::kTcp});
    run_ranks(decode, [&](Rank& rank) {
      for (const Place place : {Place::kHeap, Place::kOrdinary, Place::kHeap}) {
        Round::prepare(rank, throughput, place).run_and_verify();
        LowLatencyRound::prepare(rank, decode).run_and_verify();
      }
      EXPECT_GT(rank.communicator().bytes_between_nodes(), 0U);
    });
  }
}

TEST_F(Provider, RanksThatCloseAtOnceEndCleanly) {
  const ScopedCluster scope({.nodes = 2, .node_size = 1, .link = Link::kTcp});
  const RoundCase reference({.tokens = {6, 9}, .ranks_per_node = 1});
  const int closes = test_provider() == "tcp" ? 3 : 50;
  const auto body = [&](Rank& rank) {
    Round::prepare(rank, reference).run_and_verify();
    rank.barrier();  // So that their last writes cross.
    rank.disconnect();
  };
  for (int close = 0; close < closes && !HasFailure(); ++close) run_ranks(2, body, test_options(0));
}

}  // namespace
}  // namespace shuttle::test
