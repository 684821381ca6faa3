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

/// The first of two nodes of one rank each. Its queue is full, and nobody empties it.
class StuckProxy : public testing::Test {
 protected:
  StuckProxy() {
    static_cast<protocol::Geometry&>(context_) = {.rank = 0, .ranks = 2, .node_size = 1};
    context_.timeout_ns = 20'000'000;
    context_.mailbox = mailbox_.get();
    context_.controls[0] = control_.get();
    protocol::NetworkView& network = context_.network_view;
    network.layout = {context_, 1 << 20, 1 << 16};
    dock_.resize(network.layout.bytes() / sizeof(Line));
    network.docks[0] = reinterpret_cast<std::byte*>(dock_.data());
    network.queue = queue_.get();
    context_.state().network.commands.write(protocol::Queue::kDepth);
  }

  [[nodiscard]] const protocol::Context& context() const { return context_; }

 private:
  struct alignas(128) Line {};

  std::unique_ptr<protocol::Mailbox> mailbox_ = std::make_unique<protocol::Mailbox>();
  std::unique_ptr<protocol::Control> control_ = std::make_unique<protocol::Control>();
  std::unique_ptr<protocol::Queue> queue_ = std::make_unique<protocol::Queue>();
  std::vector<Line> dock_;
  protocol::GroupContext context_;
};

TEST_F(StuckProxy, FailsTheSendAtItsDeadlineAndLeavesTheCallInTheJournal) {
  constexpr auto kOperation = protocol::Operation::kLowLatencyCombine;
  protocol::low_latency::Exchange args{};
  args.outline = {3, 512, 8, 2, Type::kBFloat16, kOperation};
  protocol::low_latency::Traffic traffic{};
  const std::uint64_t start = protocol::now_ns();
  end_send(cpu::Thread(0, 1), protocol::Call(context(), kOperation), args, true, 0, traffic);
  EXPECT_GE(protocol::now_ns() - start, context().timeout_ns);

  protocol::Mailbox& mailbox = *context().mailbox;
  ASSERT_TRUE(mailbox.failed.reached(1));
  EXPECT_EQ(mailbox.fault.cause, protocol::Cause::kTimeout);
  EXPECT_EQ(mailbox.fault.phase, protocol::Phase::kProxy);
  EXPECT_EQ(mailbox.fault.culprit, 0);
  const auto entry = mailbox.journal.read(protocol::Journal::page_of(kOperation, 1));
  EXPECT_EQ(entry.epoch, 1U);
  EXPECT_EQ(entry.outline.tokens, 3);
}

}  // namespace
}  // namespace shuttle::test
