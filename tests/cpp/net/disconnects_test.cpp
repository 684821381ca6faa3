// When a proxy may take its connection to a peer for ended.
#include "net/proxy/disconnects.hpp"

#include <gtest/gtest.h>

#include <thread>

namespace shuttle::test {
namespace {

class Disconnecting : public testing::Test, public transport::Carrier {
 protected:
  bool start(const protocol::Put& put, std::uint64_t id, bool /*more*/) override {
    EXPECT_EQ(put.signal_op.bits, protocol::SignalOp::of(9, 4).bits);
    if (!busy) ids.push_back(id);
    return !busy;
  }
  void progress(Events& /*events*/) override {}
  bool finishes() {
    disconnects.advance(*this);
    return disconnects.finished();
  }

  transport::Disconnects disconnects{protocol::SignalOp::of(9, 4)};
  bool busy = false;
  std::vector<std::uint64_t> ids;
};

TEST_F(Disconnecting, TakesOneWriteEachWayInEitherOrder) {
  for (const int peer : {1, 2}) disconnects.begin(peer, std::chrono::hours(1));
  busy = true;
  disconnects.receive(1);
  EXPECT_FALSE(finishes());
  busy = false;
  EXPECT_FALSE(finishes());
  ASSERT_EQ(ids.size(), 2U);
  EXPECT_FALSE(disconnects.land(1));
  for (const std::uint64_t id : ids) EXPECT_TRUE(disconnects.land(id));
  EXPECT_FALSE(finishes());
  disconnects.receive(2);
  EXPECT_TRUE(finishes());
  EXPECT_EQ(ids.size(), 2U);
}

TEST_F(Disconnecting, WaitsForNoPeerThatIsLostAndNotLongForASilentOne) {
  disconnects.begin(1, std::chrono::hours(1));
  disconnects.give_up(1);
  disconnects.begin(2, std::chrono::milliseconds(1));
  disconnects.advance(*this);
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
  EXPECT_TRUE(finishes());
  ASSERT_EQ(ids.size(), 1U);
  EXPECT_TRUE(disconnects.land(ids[0]));  // However late, it is taken for no other write.
}

}  // namespace
}  // namespace shuttle::test
