// The way from a stage to a carrier: the queue, the backlog, and the room that a dock has.
#include <gtest/gtest.h>

#include <memory>
#include <tuple>
#include <vector>

#include "net/proxy/pending_writes.hpp"
#include "runtime/setup/footprint.hpp"
#include "shuttle/low_latency.hpp"

namespace shuttle::test {
namespace {

using protocol::Chime;
using protocol::Queue;
using protocol::Write;

auto fields(const Write& write) {
  return std::tuple(write.peer, write.bytes, write.from, write.to, write.chime.bits, write.fenced);
}

TEST(Queue, HoldsTheLargestWriteAndTellsItsLapsApart) {
  const auto queue = std::make_unique<Queue>();
  const Write largest{kMaxRanks - 1,
                      (32 << 20) - 16,
                      Queue::kMostDockBytes - 16,
                      Queue::kMostDockBytes - 32,
                      Chime::of(Chime::kBells - 1, Chime::kAmounts - 1),
                      true};
  std::uint64_t number = 5;
  for (const Write& write : {Write{}, largest, Write{}}) {
    EXPECT_FALSE(queue->peek(number));
    queue->post(number, write);
    EXPECT_EQ(fields(queue->peek(number).value_or(Write{-1, 0, 0, 0, {}})), fields(write));
    number += Queue::kDepth;
  }
}

/// Takes no write for peer 2, and only so many in all.
class Recorder final : public transport::Carrier {
 public:
  bool start(const Write& write, std::uint64_t id, bool /*more*/) override {
    if (write.peer == 2 || writes.size() == most) return false;
    writes.push_back(fields(write));
    ids.push_back(id);
    return true;
  }
  void progress(News& /*news*/) override {}

  std::size_t most = SIZE_MAX;
  std::vector<decltype(fields({}))> writes;
  std::vector<std::uint64_t> ids;
};

TEST(Backlog, JoinsWritesThatContinueEachOtherAndWaitsForNoStuckPeer) {
  transport::Backlog backlog(3);
  backlog.add({1, 32, 0, 128, Chime::of(7)}, 0);
  backlog.add({2, 32, 0, 128, Chime::of(7)}, 1);
  backlog.add({1, 32, 32, 160, Chime::of(7, 2)}, 2);
  backlog.add({1, 32, 64, 192, Chime::of(8)}, 3);
  Recorder carrier;
  EXPECT_TRUE(backlog.start(carrier));
  EXPECT_EQ(carrier.writes, (std::vector{fields({1, 64, 0, 128, Chime::of(7, 3)}),
                                         fields({1, 32, 64, 192, Chime::of(8)})}));

  for (const std::uint64_t id : carrier.ids) backlog.land(id);
  const auto oldest = backlog.oldest().value_or(transport::Backlog::Oldest{});
  EXPECT_EQ(oldest.peer, 2);
  EXPECT_EQ(oldest.commands_before, 1);
  EXPECT_TRUE(backlog.abandon(2));
  EXPECT_FALSE(backlog.oldest());
}

TEST(Backlog, HoldsAFencedWriteAndAllBehindItEvenForAnExcusedPeer) {
  transport::Backlog backlog(2);
  backlog.add({1, 32, 0, 128, Chime::of(7)}, 0);
  backlog.add({1, 32, 32, 160, Chime::of(7), true}, 1);
  backlog.add({1, 32, 64, 192, Chime::of(7)}, 2);
  Recorder carrier;
  EXPECT_TRUE(backlog.start(carrier));
  backlog.excuse(1);
  EXPECT_FALSE(backlog.oldest());
  EXPECT_FALSE(backlog.start(carrier));
  ASSERT_EQ(carrier.ids.size(), 1);

  backlog.land(carrier.ids[0]);
  EXPECT_TRUE(backlog.start(carrier));
  EXPECT_EQ(carrier.writes, (std::vector{fields({1, 32, 0, 128, Chime::of(7)}),
                                         fields({1, 32, 32, 160, Chime::of(7), true}),
                                         fields({1, 32, 64, 192, Chime::of(7)})}));
}

TEST(Backlog, StartsEachWriteOnceAndInOrderHoweverFewTheCarrierTakes) {
  for (const int taken : {1, 2, 5, 9}) {
    transport::Backlog backlog(2);
    Recorder carrier;
    decltype(carrier.writes) added;
    for (int turn = 0; turn < 40; ++turn) {
      for (int i = 0; turn < 8 && i < 5; ++i) {
        const Write write{1, 16, 32 * std::ssize(added), 0, Chime::of(7)};
        backlog.add(write, added.size());
        added.push_back(fields(write));
      }
      carrier.most = carrier.writes.size() + taken;
      backlog.start(carrier);
    }
    EXPECT_EQ(carrier.writes, added) << taken;
    for (const std::uint64_t id : carrier.ids) backlog.land(id);
    EXPECT_FALSE(backlog.oldest()) << taken;
  }
}

TEST(Dock, HasAnOutboxForEveryRowOfAnEvenCombine) {
  constexpr int kTokens = 512;
  constexpr int kHidden = 7168;
  for (const int ranks : {16, 64, kMaxRanks}) {
    const std::size_t staging = staging_bytes({ranks, kTokens, kHidden, kMaxTopK});
    const runtime::Footprint footprint({0, ranks, 8}, std::size_t{32} << 20U, staging);
    EXPECT_GE(footprint.dock.outbox_bytes(), std::int64_t{kTokens} * kMaxTopK * (2 * kHidden + 256))
        << ranks;
  }
}

}  // namespace
}  // namespace shuttle::test
