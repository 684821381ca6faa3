// The way from a stage to a carrier: the proxy's FIFO, its pending writes, and the room that an
// RDMA buffer has.
#include <gtest/gtest.h>

#include <memory>
#include <tuple>
#include <vector>

#include "net/proxy/pending_writes.hpp"
#include "runtime/setup/footprint.hpp"
#include "shuttle/low_latency.hpp"

namespace shuttle::test {
namespace {

using protocol::ProxyFifo;
using protocol::Put;
using protocol::SignalOp;

auto fields(const Put& put) {
  return std::tuple(put.peer, put.bytes, put.from, put.to, put.signal_op.bits, put.fenced);
}

TEST(ProxyFifo, HoldsTheLargestWriteAndTellsItsLapsApart) {
  const auto fifo = std::make_unique<ProxyFifo>();
  const Put largest{kMaxRanks - 1,
                    protocol::kMaxPutBytes - 16,
                    ProxyFifo::kMaxRdmaBytes - 16,
                    ProxyFifo::kMaxRdmaBytes - 32,
                    SignalOp::of(SignalOp::kSignals - 1, SignalOp::kAmounts - 1),
                    true};
  std::uint64_t number = 5;
  for (const Put& put : {Put{}, largest, Put{}}) {
    EXPECT_FALSE(fifo->peek(number));
    fifo->post(number, put);
    EXPECT_EQ(fields(fifo->peek(number).value_or(Put{-1, 0, 0, 0, {}})), fields(put));
    number += ProxyFifo::kDepth;
  }
}

/// Takes no write for peer 2, and only so many in all.
class Recorder final : public transport::Carrier {
 public:
  bool start(const Put& put, std::uint64_t id, bool /*more*/) override {
    if (put.peer == 2 || writes.size() == most) return false;
    writes.push_back(fields(put));
    ids.push_back(id);
    return true;
  }
  void progress(Events& /*events*/) override {}

  std::size_t most = SIZE_MAX;
  std::vector<decltype(fields({}))> writes;
  std::vector<std::uint64_t> ids;
};

TEST(PendingWrites, JoinsWritesThatContinueEachOtherAndWaitsForNoStuckPeer) {
  transport::PendingWrites pending(3);
  pending.add({1, 32, 0, 128, SignalOp::of(7)}, 0);
  pending.add({2, 32, 0, 128, SignalOp::of(7)}, 1);
  pending.add({1, 32, 32, 160, SignalOp::of(7, 2)}, 2);
  pending.add({1, 32, 64, 192, SignalOp::of(8)}, 3);
  Recorder carrier;
  EXPECT_TRUE(pending.start(carrier));
  EXPECT_EQ(carrier.writes, (std::vector{fields({1, 64, 0, 128, SignalOp::of(7, 3)}),
                                         fields({1, 32, 64, 192, SignalOp::of(8)})}));

  for (const std::uint64_t id : carrier.ids) pending.land(id);
  const auto oldest = pending.oldest().value_or(transport::PendingWrites::Oldest{});
  EXPECT_EQ(oldest.peer, 2);
  EXPECT_EQ(oldest.commands_before, 1);
  EXPECT_TRUE(pending.drop(2));
  EXPECT_FALSE(pending.oldest());
}

TEST(PendingWrites, JoinsWritesWithoutSignalsUnlessThatWouldMoveAFlaggedPacket) {
  for (const bool flagged_packets : {false, true}) {
    transport::PendingWrites pending(2, flagged_packets);
    pending.add({1, 32, 0, 128, {}}, 0);
    pending.add({1, 32, 32, 160, {}}, 1);
    pending.add({1, 32, 64, 192, SignalOp::of(7)}, 2);
    Recorder carrier;
    pending.start(carrier);
    ASSERT_EQ(carrier.writes.size(), flagged_packets ? 3U : 2U);
    EXPECT_EQ(carrier.writes[0], fields({1, flagged_packets ? 32 : 64, 0, 128, {}}));
  }
}

TEST(PendingWrites, HoldsAFencedWriteAndAllBehindItEvenForAnAbandonedPeer) {
  transport::PendingWrites pending(2);
  pending.add({1, 32, 0, 128, SignalOp::of(7)}, 0);
  pending.add({1, 32, 32, 160, SignalOp::of(7), true}, 1);
  pending.add({1, 32, 64, 192, SignalOp::of(7)}, 2);
  Recorder carrier;
  EXPECT_TRUE(pending.start(carrier));
  pending.abandon(1);
  EXPECT_FALSE(pending.oldest());
  EXPECT_FALSE(pending.start(carrier));
  ASSERT_EQ(carrier.ids.size(), 1);

  pending.land(carrier.ids[0]);
  EXPECT_TRUE(pending.start(carrier));
  EXPECT_EQ(carrier.writes, (std::vector{fields({1, 32, 0, 128, SignalOp::of(7)}),
                                         fields({1, 32, 32, 160, SignalOp::of(7), true}),
                                         fields({1, 32, 64, 192, SignalOp::of(7)})}));
}

TEST(PendingWrites, StartsEachWriteOnceAndInOrderHoweverFewTheCarrierTakes) {
  for (const int taken : {1, 2, 5, 9}) {
    transport::PendingWrites pending(2);
    Recorder carrier;
    decltype(carrier.writes) added;
    for (int iteration = 0; iteration < 40; ++iteration) {
      for (int i = 0; iteration < 8 && i < 5; ++i) {
        const Put put{1, 16, 32 * std::ssize(added), 0, SignalOp::of(7)};
        pending.add(put, added.size());
        added.push_back(fields(put));
      }
      carrier.most = carrier.writes.size() + taken;
      pending.start(carrier);
    }
    EXPECT_EQ(carrier.writes, added) << taken;
    for (const std::uint64_t id : carrier.ids) pending.land(id);
    EXPECT_FALSE(pending.oldest()) << taken;
  }
}

TEST(RdmaBuffer, HasASendBufferForEveryRowOfAnEvenCombine) {
  constexpr int kTokens = 512;
  constexpr int kHidden = 7168;
  for (const int ranks : {16, 64, kMaxRanks}) {
    const std::size_t staging = staging_bytes({ranks, kTokens, kHidden, kMaxTopK});
    const runtime::Footprint footprint({0, ranks, 8}, std::size_t{32} << 20U, staging);
    EXPECT_GE(footprint.rdma_layout.send_buffer_bytes(),
              std::int64_t{kTokens} * kMaxTopK * (2 * kHidden + 256))
        << ranks;
  }
}

}  // namespace
}  // namespace shuttle::test
