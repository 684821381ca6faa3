// How puts are spread over several NICs.
#include "net/proxy/striped_carrier.hpp"

#include <gtest/gtest.h>

#include <array>
#include <numeric>
#include <utility>

namespace shuttle::test {
namespace {

/// Delivers whatever it takes at its next progress.
class CountingNic final : public transport::Carrier {
 public:
  bool start(const protocol::Put& put, std::uint64_t id, bool more) override {
    EXPECT_FALSE(more);
    if (full) return false;
    bytes += put.bytes;
    ids_.push_back(id);
    return true;
  }
  void progress(Events& events) override {
    for (const std::uint64_t id : std::exchange(ids_, {})) events.delivered.push_back(id);
  }

  bool full = false;
  int bytes = 0;

 private:
  std::vector<std::uint64_t> ids_;
};

class Striping : public testing::Test {
 protected:
  Striping() {
    for (CountingNic*& nic : nics) {
      auto made = std::make_unique<CountingNic>();
      nic = made.get();
      striped.add(std::move(made));
    }
  }

  std::array<CountingNic*, 4> nics{};
  transport::StripedCarrier striped;
};

TEST_F(Striping, EvensOutTheBytesAndDeliversEachPutOnce) {
  // Taking the NICs in turn would give all the long puts to one.
  std::vector<std::uint64_t> ids(400);
  std::iota(ids.begin(), ids.end(), 0);
  for (const std::uint64_t id : ids)
    ASSERT_TRUE(striped.start({1, id % 4 == 0 ? 4096 : 16, 0, 0, {}}, id, true));
  for (const CountingNic* nic : nics) EXPECT_NEAR(nic->bytes, 25 * (4096 + 48), 4096);

  transport::Carrier::Events events;
  striped.progress(events);
  std::ranges::sort(events.delivered);
  EXPECT_EQ(events.delivered, ids);
}

TEST_F(Striping, RefusesAPutOnlyIfEveryNicDoes) {
  for (CountingNic* nic : nics) nic->full = true;
  EXPECT_FALSE(striped.start({1, 16, 0, 0, {}}, 0, false));
  nics[2]->full = false;
  for (int id = 0; id < 3; ++id) EXPECT_TRUE(striped.start({1, 16, 0, 0, {}}, id, false));
  EXPECT_EQ(nics[2]->bytes, 48);
}

}  // namespace
}  // namespace shuttle::test
