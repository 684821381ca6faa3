// Counts the signals that low-latency calls hand to the port, with 4 nodes of 8 ranks.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <cstdlib>
#include <thread>
#include <vector>

#include "runtime/calls/low_latency_args.hpp"
#include "runtime/setup/connect.hpp"
#include "support/random.hpp"

namespace shuttle::test {
namespace {

constexpr int kCountedRanks = 32;
constexpr int kCountedNodeSize = 8;
constexpr int kFarRanks = kCountedRanks - kCountedNodeSize;

struct Count {
  int puts = 0;
  int signals = 0;
};

/// One rank's dispatch and combine of 128 tokens, which each take 8 of 256 experts.
class CountedRank {
 public:
  CountedRank(const transport::Bootstrap& bootstrap, Topology topology)
      : connection_(runtime::connect(bootstrap, options(topology))) {
    Random random(bootstrap.rank());
    for (int token = 0; token < kTokens; ++token) {
      x_.insert(x_.end(), kHidden, static_cast<float>(bootstrap.rank() * kTokens + token));
      for (int k = 0; k < kTopK;) {
        const int id = random.between(0, kExperts - 1);
        if (std::find(ids_.end() - k, ids_.end(), id) != ids_.end()) continue;
        ids_.push_back(id);
        ++k;
      }
    }
    const auto shape = runtime::shape_of(kCountedRanks, handle_);
    routes_ =
        connection_.executor->allocate(protocol::low_latency::Routes::at(nullptr, shape).bytes);
    handle_.memory = routes_.get();
  }

  Count dispatch() {
    std::array<std::int32_t, kExperts / kCountedRanks> counts{};
    return run(runtime::low_latency_task(
        connection_.context, handle_,
        LowLatencyDispatchInput{
            x_.data(), kHidden, Type::kFloat32, {ids_.data(), Type::kInt64, kTopK}},
        {.x = rows_.data(), .counts = counts.data()}));
  }

  /// Each expert returns its rows as they came, so every token must come back as it left.
  Count combine() {
    const std::vector<float> weights(ids_.size(), 1.0F / kTopK);
    std::vector<float> sums(x_.size());
    const Count count =
        run(runtime::low_latency_task(connection_.context, handle_,
                                      LowLatencyCombineInput{.x = rows_.data(),
                                                             .hidden = kHidden,
                                                             .type = Type::kFloat32,
                                                             .weights = weights.data()},
                                      {.x = sums.data()}));
    EXPECT_EQ(sums, x_);
    return count;
  }

 private:
  static constexpr int kTokens = 128;
  static constexpr int kTopK = 8;
  static constexpr int kExperts = 256;
  static constexpr int kHidden = 8;

  static Options options(Topology topology) {
    const NetworkOptions network{
        .ranks_per_node = kCountedNodeSize, .topology = topology, .eager = false};
    return {.backend = Backend::kCpu,
            .heap_bytes = 0,
            .staging_bytes =
                staging_bytes({kCountedRanks, kTokens, kHidden, kTopK, Type::kFloat32, network}),
            .timeout_seconds = 60,
            .network = network};
  }

  /// The FIFO is deep enough to hold all of the call's commands afterwards.
  template <typename Args>
  Count run(Args args) {
    args.pending_slot = 0;
    args.send = args.receive = true;
    connection_.executor->run(connection_.context, args, {}, 1);
    Count count;
    while (const auto put = connection_.context.network().port.fifo().peek(commands_)) {
      ++commands_;
      ++count.puts;
      count.signals += put->signal_op.empty() ? 0 : 1;
    }
    return count;
  }

  runtime::Connection connection_;
  std::vector<float> x_;
  std::vector<std::int64_t> ids_;
  std::vector<float> rows_ = std::vector<float>(std::size_t{kExperts} * kTokens * kHidden);
  std::shared_ptr<void> routes_;
  LowLatencyHandle handle_{nullptr, kTokens, kTokens, kExperts, kTopK};
  std::uint64_t commands_ = 0;
};

class SignalCount : public testing::Test {
 protected:
  // NOLINTBEGIN(concurrency-mt-unsafe): no rank runs meanwhile.
  void TearDown() override {
    ::unsetenv("SHUTTLE_NETWORK");
    ::unsetenv("SHUTTLE_WIRE");
  }

  /// Two for each rank: its dispatch's and its combine's.
  std::vector<Count> count_over(const char* wire, Topology topology) {
    ::setenv("SHUTTLE_NETWORK", "wire", /*replace=*/1);
    ::setenv("SHUTTLE_WIRE", wire, /*replace=*/1);
    // NOLINTEND(concurrency-mt-unsafe)
    std::vector<Count> counts(std::size_t{2} * kCountedRanks);
    std::vector<std::jthread> threads;
    threads.reserve(kCountedRanks);
    for (int index = 0; index < kCountedRanks; ++index) {
      threads.emplace_back([&, index] {
        const transport::AllGather all_gather = [&](auto mine, auto all) {
          gather(index, mine, all);
        };
        CountedRank rank({index, kCountedRanks, all_gather}, topology);
        counts[index] = rank.dispatch();
        counts[kCountedRanks + index] = rank.combine();
        barrier_.arrive_and_wait();
      });
    }
    threads.clear();
    return counts;
  }

 private:
  void gather(int rank, std::span<const std::byte> mine, std::span<std::byte> all) {
    records_[rank] = mine;
    barrier_.arrive_and_wait();
    auto to = all.begin();
    for (const auto record : records_) to = std::ranges::copy(record, to).out;
    barrier_.arrive_and_wait();
  }

  std::barrier<> barrier_{kCountedRanks};
  std::array<std::span<const std::byte>, kCountedRanks> records_;
};

TEST_F(SignalCount, IsOneForEachPeerWhereThePortOrdersSignals) {
  for (const Topology topology : {Topology::kMesh, Topology::kRails}) {
    for (const Count count : count_over("jitter=200,ordered=1", topology)) {
      EXPECT_EQ(count.signals, kFarRanks);
      EXPECT_GT(count.puts, 300);
    }
  }
}

TEST_F(SignalCount, IsOneForEachPutElsewhere) {
  for (const Count count : count_over("jitter=200", Topology::kMesh)) {
    EXPECT_EQ(count.signals, count.puts);
    EXPECT_GT(count.puts, 600);
  }
}

}  // namespace
}  // namespace shuttle::test
