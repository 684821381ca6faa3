// A send whose proxy takes no more commands.
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "backend/cpu/threads.hpp"
#include "protocol/low_latency/send.hpp"

namespace shuttle::test {
namespace {

/// The first of two nodes of one rank each. Its FIFO is full, and nobody empties it.
class StuckProxy : public testing::Test {
 protected:
  StuckProxy() {
    static_cast<protocol::RankTopology&>(context_) = {.rank = 0, .ranks = 2, .node_size = 1};
    context_.timeout_ns = 20'000'000;
    context_.host_status = host_status_.get();
    context_.controls[0] = control_.get();
    context_.own_state = &control_->state;
    protocol::NetworkView& network = context_.network_view;
    network.layout = {context_, 1 << 20, 1 << 16};
    rdma_buffer_.resize(network.layout.bytes() / sizeof(Line));
    network.rdma_buffers[0] = reinterpret_cast<std::byte*>(rdma_buffer_.data());
    network.port = protocol::PortView::proxied(fifo_.get());
    context_.state().network.commands.write(protocol::ProxyFifo::kDepth);
  }

  [[nodiscard]] const protocol::GroupContext& context() const { return context_; }

 private:
  struct alignas(128) Line {};

  std::unique_ptr<protocol::HostStatus> host_status_ = std::make_unique<protocol::HostStatus>();
  std::unique_ptr<protocol::ControlBlock> control_ = std::make_unique<protocol::ControlBlock>();
  std::unique_ptr<protocol::ProxyFifo> fifo_ = std::make_unique<protocol::ProxyFifo>();
  std::vector<Line> rdma_buffer_;
  protocol::GroupContext context_;
};

TEST_F(StuckProxy, FailsTheSendAtItsDeadlineAndLeavesTheCallInTheFlightRecorder) {
  constexpr auto kOperation = protocol::Operation::kLowLatencyCombine;
  protocol::low_latency::CommonArgs args{};
  args.call_record = {3, 512, 8, 2, Type::kBFloat16, kOperation};
  protocol::low_latency::Traffic traffic{};
  const std::uint64_t start = protocol::now_ns();
  end_send(cpu::Thread(0, 1), protocol::Call(context(), kOperation), args, true, 0, traffic);
  EXPECT_GE(protocol::now_ns() - start, context().timeout_ns);

  protocol::HostStatus& host_status = *context().host_status;
  ASSERT_TRUE(host_status.failed.reached(1));
  EXPECT_EQ(host_status.fault.cause, protocol::Cause::kTimeout);
  EXPECT_EQ(host_status.fault.phase, protocol::Phase::kProxy);
  EXPECT_EQ(host_status.fault.culprit, 0);
  const auto entry =
      host_status.flight_recorder.read(protocol::FlightRecorder::slot_of(kOperation, 1));
  EXPECT_EQ(entry.epoch, 1U);
  EXPECT_EQ(entry.call_record.tokens, 3);
}

}  // namespace
}  // namespace shuttle::test
