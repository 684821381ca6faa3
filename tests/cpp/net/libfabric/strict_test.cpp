// The paths that only a NIC would take, on a provider that plays one.
#include <fcntl.h>

#include "net/libfabric/carriers.hpp"
#include "net/libfabric/refusal.hpp"
#include "net/libfabric/strict_provider.hpp"

namespace shuttle::test {
namespace {

using Ids = std::vector<std::uint64_t>;

constexpr protocol::Put write_to(int peer) { return {peer, 16, 0, Carriers::kRdmaBytes / 2, {}}; }

/// Has only what registering its memory takes.
class FakeGpu final : public transport::GpuInterface {
 public:
  [[nodiscard]] int ordinal() const override { return 5; }
  [[nodiscard]] transport::FileDescriptor dma_buf(
      const transport::Region& /*region*/) const override {
    descriptor = exports ? ::open("/dev/null", O_RDONLY | O_CLOEXEC) : -1;
    return transport::FileDescriptor(descriptor);
  }

  [[nodiscard]] std::string pci_address() const override { unexpected(); }
  transport::MemorySystem& pinned_memory() override { unexpected(); }
  transport::MemorySystem& registrable_memory() override { unexpected(); }
  void expect_nic_writes_in_order() const override {}
  void publish_nic_writes() const noexcept override {}
  [[nodiscard]] void* kernels() const override { unexpected(); }

  bool exports = true;
  mutable int descriptor = -1;

 private:
  [[noreturn]] static void unexpected() { throw std::logic_error("not part of registering"); }
};

class Strict : public testing::Test {
 protected:
  Carriers open(const std::vector<std::vector<int>>& peers, const FakeGpu* on = nullptr) {
    return {provider.library, provider.info, peers, on};
  }
  std::string register_gpu_memory() {
    open({{}}, &gpu);
    return provider.registered.back();
  }

  void promise_order() {
    provider.info.tx_attr->msg_order = provider.info.rx_attr->msg_order = FI_ORDER_RMA_WAW;
    provider.info.ep_attr->max_msg_size = provider.info.ep_attr->max_order_waw_size = 1 << 30;
  }

  StrictProvider provider;
  FakeGpu gpu;
};

TEST_F(Strict, WritesAreExactUnderEveryMode) {
  open({{1}, {0}}).expect_exact_writes();
  EXPECT_GT(provider.batched_writes, 0);
}

TEST_F(Strict, EfaIsPromisedNoFurtherWrite) {
  provider.call_itself("efa");
  open({{1}, {0}}, &gpu).expect_exact_writes();
  EXPECT_EQ(provider.batched_writes, 0);
}

TEST_F(Strict, WritesAreExactThroughADmaBuf) { open({{1}, {0}}, &gpu).expect_exact_writes(); }

TEST_F(Strict, OnlyPeersAreAddressed) {
  Carriers ranks = open({{2}, {}, {}});
  EXPECT_EQ(provider.inserted, std::vector<fi_addr_t>{2});
  EXPECT_FALSE(ranks[0].carrier->start(write_to(1), 0, false));
}

TEST_F(Strict, ARefusedWriteDoesNotHoldBackItsBatch) {
  Carriers ranks = open({{1, 2}, {0}, {0}});
  provider.busy = {2};
  ASSERT_TRUE(ranks[0].carrier->start(write_to(1), 7, true));
  ASSERT_FALSE(ranks[0].carrier->start(write_to(2), 8, false));
  ranks.progress();
  EXPECT_EQ(ranks[0].events.delivered, Ids{7});
  EXPECT_TRUE(ranks[1].events.signal_ops.empty());
}

TEST_F(Strict, ABatchEndsOnceTheProviderHasRoomAgain) {
  Carriers ranks = open({{1}, {0}});
  ASSERT_TRUE(ranks[0].carrier->start(write_to(1), 7, true));
  provider.busy = {1};
  ASSERT_FALSE(ranks[0].carrier->start(write_to(1), 8, false));
  provider.busy = {};
  ASSERT_TRUE(ranks.progress_until([&] { return !ranks[0].events.delivered.empty(); }));
  EXPECT_EQ(ranks[0].events.delivered, Ids{7});
}

TEST_F(Strict, AStoppedPeerDoesNotFillTheSendQueue) {
  Carriers ranks = open({{1, 2}, {0}, {0}});
  provider.stopped = {1};
  std::uint64_t id = 0;
  while (ranks[0].carrier->start(write_to(1), id, true)) ++id;
  ASSERT_TRUE(ranks[0].carrier->start(write_to(2), id, false));
  ranks.progress();
  EXPECT_EQ(ranks[0].events.delivered, Ids{id});
}

TEST_F(Strict, AFailedWriteIsALossOfItsPeerAlone) {
  Carriers ranks = open({{1, 2}, {0}, {0}});
  provider.dead = {2};
  ASSERT_TRUE(ranks.start(0, write_to(2), 0) && ranks.start(0, write_to(1), 1));
  const auto& events = ranks[0].events;
  ASSERT_TRUE(ranks.progress_until([&] { return !events.delivered.empty(); }));
  EXPECT_EQ(events.delivered, Ids{1});
  ASSERT_EQ(events.losses.size(), 1U);
  EXPECT_EQ(events.losses[0].peer, 2);
  EXPECT_EQ(events.losses[0].reason, "unreachable");
}

TEST_F(Strict, SignalsAreOrderedOnlyIfBothSidesOrderWritesOfEverySize) {
  const auto ordered = [&] { return open({{}})[0].carrier->orders_signals(); };
  promise_order();
  EXPECT_TRUE(ordered());
  provider.info.tx_attr->msg_order = FI_ORDER_SAS | FI_ORDER_ATOMIC_WAW;
  provider.info.rx_attr->msg_order = provider.info.tx_attr->msg_order;
  EXPECT_FALSE(ordered());
  provider.info.tx_attr->msg_order = FI_ORDER_RMA_WAW;
  EXPECT_FALSE(ordered());
  promise_order();
  provider.info.ep_attr->max_order_waw_size = 8192;
  EXPECT_FALSE(ordered());
}

TEST_F(Strict, WithOrderedSignalsEveryLossIsKnownBeforeARefusedWriteIsTriedAgain) {
  promise_order();
  Carriers ranks = open({{1, 2}, {0}, {0}});
  provider.dead = {1, 2};
  ASSERT_TRUE(ranks.start(0, write_to(1), 0) && ranks.start(0, write_to(2), 1));
  provider.busy = {2};
  ASSERT_FALSE(ranks[0].carrier->start(write_to(2), 2, false));
  ranks.progress();
  ASSERT_EQ(ranks[0].events.losses.size(), 2U);
  EXPECT_EQ(ranks[0].events.losses[1].peer, 2);
}

TEST_F(Strict, GpuMemoryIsADmaBufWhereAllAllowIt) {
  const std::string how = register_gpu_memory();
  EXPECT_EQ(how, concat("dma-buf:", gpu.descriptor));
}

TEST_F(Strict, GpuMemoryIsOtherwiseRegisteredByAddress) {
  provider.library.version = FI_VERSION(1, 19);
  EXPECT_EQ(register_gpu_memory(), "cuda:5");
  provider.library.version = FI_VERSION(1, 20);
  gpu.exports = false;
  EXPECT_EQ(register_gpu_memory(), "cuda:5");
  gpu.exports = true;
  provider.takes_dma_bufs = false;
  EXPECT_EQ(register_gpu_memory(), "cuda:5");
}

TEST_F(Strict, GpuMemoryThatTheNicCannotReachIsAnError) {
  provider.takes_dma_bufs = provider.takes_gpu_addresses = false;
  EXPECT_TRUE(
      refuses([&] { register_gpu_memory(); }, {"nvidia-peermem", "SHUTTLE_HOST_STAGING=1"}));
  provider.needs_cuda_calls = true;
  EXPECT_TRUE(refuses([&] { register_gpu_memory(); }, {"without CUDA calls"}));
}

}  // namespace
}  // namespace shuttle::test
