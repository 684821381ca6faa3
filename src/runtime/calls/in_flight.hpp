// The low-latency calls that have sent and have yet to receive.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "backend/executor.hpp"
#include "runtime/calls/checks.hpp"
#include "shuttle/low_latency.hpp"

namespace shuttle::runtime {

class InFlight {
 public:
  /// Which of the device's pending slots the next call takes. A graph may be replayed while an
  /// eager call is in flight, so the two kinds have their own.
  [[nodiscard]] int next_pending_slot(bool captured) const {
    const std::uint64_t slot = (calls_ + 1) % kMaxInFlight;
    expect(!pending_[slot].receive,
           "the call before the last one has not been received, and only two can be in flight;"
           " run its hook first. If that was lost in a graph's capture or with eager delivery, make"
           " a new communicator");
    return static_cast<int>(slot + (captured ? kMaxInFlight : 0));
  }

  /// Counts a call that has been launched, with what is left of it, if anything.
  Ticket add(const std::optional<backend::Task>& receive) {
    const Ticket ticket{++calls_};
    pending_[calls_ % kMaxInFlight] = {ticket, receive};
    return receive ? ticket : Ticket::kNone;
  }

  [[nodiscard]] bool any() const { return pending_[0].receive || pending_[1].receive; }

  backend::Task take(Ticket ticket) {
    const backend::Task receive = peek(ticket);
    pending_[static_cast<std::uint64_t>(ticket) % kMaxInFlight].receive.reset();
    return receive;
  }

  /// The receive, less its writes to the tensors that the caller passed in: a combine's has no
  /// tokens. With eager delivery it could then not tell when their rows had landed.
  backend::Task take_unwanted(Ticket ticket, bool eager) {
    backend::Task receive = peek(ticket);
    protocol::low_latency::CommonArgs* args = nullptr;
    if (auto* dispatch = std::get_if<protocol::low_latency::DispatchArgs>(&receive)) {
      dispatch->total_counts = nullptr;
      args = dispatch;
    } else {
      expect(!eager, "with eager delivery a combine must be received; run its hook");
      args = &std::get<protocol::low_latency::CombineArgs>(receive);
      args->routes.tokens = 0;
    }
    expect(args->pending_slot < static_cast<int>(kMaxInFlight),
           "a captured call must be received; run its hook");
    args->waits = nullptr;
    take(ticket);
    return receive;
  }

 private:
  [[nodiscard]] const backend::Task& peek(Ticket ticket) const {
    const Pending& pending = pending_[static_cast<std::uint64_t>(ticket) % kMaxInFlight];
    if (pending.ticket != ticket || !pending.receive)
      throw BadArgument("that call is not in flight; run each hook once");
    return *pending.receive;
  }

  static constexpr std::uint64_t kMaxInFlight = protocol::kPendingSlots / 2;

  struct Pending {
    Ticket ticket = Ticket::kNone;
    std::optional<backend::Task> receive;
  };

  std::uint64_t calls_ = 0;
  std::array<Pending, kMaxInFlight> pending_{};
};

}  // namespace shuttle::runtime
