// The kernels' polls of IBGDA's queues, on a made-up NIC.
#include "net/nvshmem/queue_pair.hpp"

#include <gtest/gtest.h>

#include <array>
#include <bit>

namespace shuttle::test {
namespace {

using transport::nvshmem::QueuePair;
using transport::nvshmem::QueuePairs;

struct MadeUpQueue {
  static constexpr std::uint8_t kSuccess = 0;
  static constexpr std::uint8_t kError = 13;

  void submit(std::uint64_t count) { reserved.word = submitted.word = count; }
  /// Writes the end of an mlx5 completion, for the last of the first `count` requests.
  void complete(std::uint64_t count, std::uint8_t opcode = kSuccess) {
    std::array<std::uint8_t, 8> bytes{0x08, 0xab, 0xcd, 0xef, 0, 0, 0x5a, 0};
    bytes[4] = static_cast<std::uint8_t>((count - 1) >> 8U);
    bytes[5] = static_cast<std::uint8_t>(count - 1);
    bytes[7] = static_cast<std::uint8_t>(opcode * 16 + 1);
    completion.word = std::bit_cast<std::uint64_t>(bytes);
  }
  QueuePair view(unsigned depth = 1024) { return {&completion, &reserved, &submitted, depth}; }

  protocol::RelaxedWord completion{~std::uint64_t{0}};
  protocol::RelaxedWord reserved{};
  protocol::Signal submitted{};
};

TEST(QueuePair, ANewOneHasRoomAndHasCompletedNothing) {
  MadeUpQueue queue;
  EXPECT_TRUE(queue.view().has_room());
  queue.submit(1);
  EXPECT_FALSE(queue.view().has_landed(1));
}

TEST(QueuePair, FollowsTheNicWhereverItsCounterWraps) {
  for (const unsigned depth : {128U, 4096U, 32768U}) {
    for (const std::uint64_t done : {1ULL, 255ULL, 65500ULL, 65536ULL, (1ULL << 33U) - 7}) {
      MadeUpQueue queue;
      const QueuePair view = queue.view(depth);
      queue.complete(done);
      queue.submit(done + depth / 2);
      EXPECT_TRUE(view.has_room());
      queue.submit(done + depth / 2 + 1);
      EXPECT_FALSE(view.has_room());
      queue.submit(done + depth);
      EXPECT_TRUE(view.has_landed(done));
      EXPECT_FALSE(view.has_landed(done + 1));
      EXPECT_FALSE(view.has_landed(done + depth));
    }
  }
}

TEST(QueuePair, ARequestStaysLandedHoweverManyFollowIt) {
  MadeUpQueue queue;
  for (const std::uint64_t later : {0, 1, 1023, 65000, 65535, 65536}) {
    queue.submit(10 + later);
    queue.complete(10 + later);
    EXPECT_TRUE(queue.view().has_landed(10)) << later;
  }
}

TEST(QueuePair, RequestsThatTheNicGaveUpOnMakeRoomButNeverLand) {
  MadeUpQueue queue;
  queue.submit(1000);
  queue.complete(1000, MadeUpQueue::kError);
  EXPECT_TRUE(queue.view().has_room());
  EXPECT_FALSE(queue.view().has_landed(1000));
}

class QueuesOfPe1 : public testing::Test {
 protected:
  std::array<MadeUpQueue, 4> queues;  // Two for PE 0, and two for PE 2.
  std::array<QueuePair, 4> table{queues[0].view(), queues[1].view(), queues[2].view(),
                                 queues[3].view()};
  QueuePairs all{table.data(), 4, 2, 1};
};

TEST_F(QueuesOfPe1, AFullQueueHoldsUpOnlyItsOwnPeer) {
  queues[3].submit(1000);
  EXPECT_TRUE(all.has_room(0));
  EXPECT_FALSE(all.has_room(2));
  EXPECT_TRUE(QueuePairs{}.has_room(2));
}

TEST_F(QueuesOfPe1, AFlushNamesEachPeerThatItAwaitsAndIgnoresLaterPuts) {
  queues[1].submit(5);
  queues[2].submit(3);
  protocol::FlushProgress progress = all.advance({});
  EXPECT_EQ(progress.peer, 0);
  progress = all.advance(progress);
  EXPECT_EQ(progress.peer, 0);
  queues[1].submit(9);
  queues[1].complete(5);
  progress = all.advance(progress);
  EXPECT_EQ(progress.peer, 2);
  queues[2].complete(3);
  EXPECT_LT(all.advance(progress).peer, 0);
}

}  // namespace
}  // namespace shuttle::test
