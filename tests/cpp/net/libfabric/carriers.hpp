// The carriers of a few ranks, all driven by the test's one thread.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <numeric>
#include <random>

#include "net/libfabric/carrier.hpp"

namespace shuttle::test {

class Carriers {
 public:
  using RmaCarrier = transport::libfabric::RmaCarrier;
  static constexpr std::size_t kRdmaBytes = std::size_t{8} << 20U;

  struct Rank {
    std::vector<std::byte> rdma_buffer =
        std::vector<std::byte>(kRdmaBytes + RmaCarrier::kSinkBytes);
    std::unique_ptr<RmaCarrier> carrier;
    transport::Carrier::Events events;
  };

  /// Takes each rank's peers. The first half of an RDMA buffer is random, and the second zeros.
  Carriers(const transport::libfabric::Library& library, fi_info& info,
           const std::vector<std::vector<int>>& peers, const transport::GpuInterface* gpu = nullptr)
      : ranks_(peers.size()) {
    std::vector<transport::libfabric::Contact> contacts;
    for (std::size_t index = 0; index < peers.size(); ++index) {
      Rank& rank = ranks_[index];
      std::mt19937_64 random(index);
      for (std::size_t at = 0; at < kRdmaBytes / 2; at += sizeof(std::uint64_t)) {
        const std::uint64_t word = random();
        std::memcpy(&rank.rdma_buffer[at], &word, sizeof(word));
      }
      const transport::Region rdma_buffer{{rank.rdma_buffer.data(), [](std::byte*) {}},
                                          rank.rdma_buffer.size()};
      rank.carrier = std::make_unique<RmaCarrier>(
          library, info, RmaCarrier::Plan{rdma_buffer, kRdmaBytes, gpu, peers[index]});
      contacts.push_back(rank.carrier->endpoint().contact());
    }
    for (const Rank& rank : ranks_) rank.carrier->meet(contacts);
  }

  Rank& operator[](int rank) { return ranks_[rank]; }

  void progress() {
    for (Rank& rank : ranks_) {
      if (rank.carrier) rank.carrier->progress(rank.events);
    }
  }

  template <typename Condition>
  [[nodiscard]] bool progress_until(Condition done) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    while (!done()) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      progress();
    }
    return true;
  }

  [[nodiscard]] bool start(int rank, const protocol::Put& put, std::uint64_t id,
                           bool more = false) {
    return progress_until([&] { return ranks_[rank].carrier->start(put, id, more); });
  }

  [[nodiscard]] bool has_landed(int source, const protocol::Put& put) const {
    return std::memcmp(&ranks_[source].rdma_buffer[put.from], &ranks_[put.peer].rdma_buffer[put.to],
                       put.bytes) == 0;
  }

  /// Rank 0 sends rank 1 puts of many sizes, with and without signals and bytes.
  void expect_exact_writes() {
    std::vector<protocol::Put> writes;
    std::vector<std::uint32_t> signal_ops;
    std::int64_t from = 0;
    const auto add = [&](int bytes, protocol::SignalOp signal_op) {
      writes.push_back({1, bytes, from, from + std::int64_t{kRdmaBytes / 2}, signal_op});
      from += bytes;
      if (!signal_op.empty()) signal_ops.push_back(signal_op.bits);
    };
    for (int i = 1; i <= 900; ++i) {
      add(std::array{0, 16, 0, 7168, 48}[i % 5],
          i % 3 == 0 ? protocol::SignalOp{} : protocol::SignalOp::of(i, i));
    }
    add(2 << 20, {0xffff'ffff});
    for (std::size_t id = 0; id < writes.size(); ++id) {
      ASSERT_TRUE(start(0, writes[id], id, id % 40 != 0 && id + 1 < writes.size()));
    }

    std::vector<std::uint32_t> heard;
    ASSERT_TRUE(progress_until([&] {
      for (const protocol::SignalOp signal_op : std::exchange(ranks_[1].events.signal_ops, {})) {
        const auto put =
            std::ranges::find(writes, signal_op.bits, [](auto& w) { return w.signal_op.bits; });
        EXPECT_TRUE(put != writes.end() && has_landed(0, *put)) << signal_op.bits;
        heard.push_back(signal_op.bits);
      }
      return heard.size() >= signal_ops.size() &&
             ranks_[0].events.delivered.size() >= writes.size();
    }));
    std::ranges::sort(heard);
    EXPECT_EQ(heard, signal_ops);
    std::vector<std::uint64_t> ids(writes.size());
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::sort(ranks_[0].events.delivered);
    EXPECT_EQ(ranks_[0].events.delivered, ids);
    EXPECT_TRUE(ranks_[0].events.signal_ops.empty() && ranks_[0].events.losses.empty());

    std::vector<std::byte> expected(kRdmaBytes / 2);
    std::copy_n(ranks_[0].rdma_buffer.begin(), from, expected.begin());
    EXPECT_EQ(std::memcmp(expected.data(), &ranks_[1].rdma_buffer[kRdmaBytes / 2], expected.size()),
              0);
  }

 private:
  std::vector<Rank> ranks_;
};

}  // namespace shuttle::test
