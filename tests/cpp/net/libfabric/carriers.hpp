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
  static constexpr std::size_t kDockBytes = std::size_t{8} << 20U;

  struct Rank {
    std::vector<std::byte> dock = std::vector<std::byte>(kDockBytes + RmaCarrier::kSinkBytes);
    std::unique_ptr<RmaCarrier> carrier;
    transport::Carrier::News news;
  };

  /// Takes each rank's peers. The first half of a dock is random, and the second zeros.
  Carriers(const transport::libfabric::Library& library, fi_info& info,
           const std::vector<std::vector<int>>& peers, const transport::Accelerator* gpu = nullptr)
      : ranks_(peers.size()) {
    std::vector<transport::libfabric::Card> cards;
    for (std::size_t index = 0; index < peers.size(); ++index) {
      Rank& rank = ranks_[index];
      std::mt19937_64 random(index);
      for (std::size_t at = 0; at < kDockBytes / 2; at += sizeof(std::uint64_t)) {
        const std::uint64_t word = random();
        std::memcpy(&rank.dock[at], &word, sizeof(word));
      }
      const transport::Region dock{{rank.dock.data(), [](std::byte*) {}}, rank.dock.size()};
      rank.carrier = std::make_unique<RmaCarrier>(
          library, info, RmaCarrier::Plan{dock, kDockBytes, gpu, peers[index]});
      cards.push_back(rank.carrier->endpoint().card());
    }
    for (const Rank& rank : ranks_) rank.carrier->meet(cards);
  }

  Rank& operator[](int rank) { return ranks_[rank]; }

  void progress() {
    for (Rank& rank : ranks_) {
      if (rank.carrier) rank.carrier->progress(rank.news);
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

  [[nodiscard]] bool start(int rank, const protocol::Write& write, std::uint64_t id,
                           bool more = false) {
    return progress_until([&] { return ranks_[rank].carrier->start(write, id, more); });
  }

  [[nodiscard]] bool has_landed(int source, const protocol::Write& write) const {
    return std::memcmp(&ranks_[source].dock[write.from], &ranks_[write.peer].dock[write.to],
                       write.bytes) == 0;
  }

  /// Rank 0 sends rank 1 writes of many sizes, with and without chimes and bytes.
  void expect_exact_writes() {
    std::vector<protocol::Write> writes;
    std::vector<std::uint32_t> chimes;
    std::int64_t from = 0;
    const auto add = [&](int bytes, protocol::Chime chime) {
      writes.push_back({1, bytes, from, from + std::int64_t{kDockBytes / 2}, chime});
      from += bytes;
      if (!chime.silent()) chimes.push_back(chime.bits);
    };
    for (int i = 1; i <= 900; ++i) {
      add(std::array{0, 16, 0, 7168, 48}[i % 5],
          i % 3 == 0 ? protocol::Chime{} : protocol::Chime::of(i, i));
    }
    add(2 << 20, {0xffff'ffff});
    for (std::size_t id = 0; id < writes.size(); ++id) {
      ASSERT_TRUE(start(0, writes[id], id, id % 40 != 0 && id + 1 < writes.size()));
    }

    std::vector<std::uint32_t> heard;
    ASSERT_TRUE(progress_until([&] {
      for (const protocol::Chime chime : std::exchange(ranks_[1].news.chimes, {})) {
        const auto write =
            std::ranges::find(writes, chime.bits, [](auto& w) { return w.chime.bits; });
        EXPECT_TRUE(write != writes.end() && has_landed(0, *write)) << chime.bits;
        heard.push_back(chime.bits);
      }
      return heard.size() >= chimes.size() && ranks_[0].news.delivered.size() >= writes.size();
    }));
    std::ranges::sort(heard);
    EXPECT_EQ(heard, chimes);
    std::vector<std::uint64_t> ids(writes.size());
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::sort(ranks_[0].news.delivered);
    EXPECT_EQ(ranks_[0].news.delivered, ids);
    EXPECT_TRUE(ranks_[0].news.chimes.empty() && ranks_[0].news.losses.empty());

    std::vector<std::byte> expected(kDockBytes / 2);
    std::copy_n(ranks_[0].dock.begin(), from, expected.begin());
    EXPECT_EQ(std::memcmp(expected.data(), &ranks_[1].dock[kDockBytes / 2], expected.size()), 0);
  }

 private:
  std::vector<Rank> ranks_;
};

}  // namespace shuttle::test
