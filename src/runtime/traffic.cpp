#include "runtime/traffic.hpp"

#include <algorithm>
#include <bit>
#include <chrono>

#include "protocol/platform.hpp"
#include "transport/failure.hpp"
#include "transport/network/port.hpp"

namespace shuttle::runtime {
namespace {

using Clock = std::chrono::steady_clock;

template <typename Done>
void await(Clock::time_point end, Done done) {
  const auto start = Clock::now();
  while (!done() && Clock::now() < end) protocol::nap(Clock::now() - start);
}

/// One of this rank's. A proxy's are in host memory.
std::uint64_t read_bell(const protocol::Context& context, backend::Executor& executor, int number) {
  protocol::Signal& bell = context.network().bells[context.place()][number];
  if (context.network().queue != nullptr) return bell.read();
  std::uint64_t value = 0;
  executor.read(&value, &bell, sizeof(value));
  return value;
}

/// Has the watchdog ask after a peer, as a stage's long wait does, and returns whether it has
/// ended.
bool has_ended(const protocol::Context& context, int peer, Clock::time_point since) {
  const auto waited = (Clock::now() - since) / std::chrono::milliseconds(10);
  if (waited == 0) return false;
  context.mailbox->late[peer].write(std::bit_cast<std::uint64_t>(
      protocol::Lateness{static_cast<std::uint32_t>(waited), 0, protocol::Operation::kPlan,
                         protocol::Phase::kDelivery}));
  const auto verdict = std::bit_cast<protocol::Verdict>(context.mailbox->verdicts[peer].read());
  return verdict.finding == protocol::Finding::kEnded;
}

/// Whatever is left at the end, the proxy need not wait for again.
void await_own_writes(const protocol::Context& context, Clock::time_point end) {
  protocol::Queue& queue = *context.network().queue;
  const auto start = Clock::now();
  const auto landed = [&] {
    const std::uint64_t taken = queue.taken.read();
    return !queue.peek(taken) && queue.delivered.reached(taken);
  };
  await(end, [&] {
    const auto peer = static_cast<int>(queue.awaited.read());
    if (has_ended(context, peer, start)) queue.excused[peer].write(1);
    return landed();
  });
  if (landed()) return;
  for (protocol::Notice& excused : queue.excused) excused.write(1);
}

/// On rails, a receive would have waited for the rows that land here for the neighbours.
void await_neighbours_rows(const protocol::Context& context, backend::Executor& executor,
                           Clock::time_point end) {
  const auto start = Clock::now();
  std::uint64_t sent = 0;
  executor.read(&sent, &context.state().sent, sizeof(sent));
  for (std::uint64_t epoch = std::max<std::uint64_t>(sent, 2) - 1; epoch <= sent; ++epoch) {
    for (int step = 0; step < context.nodes() - 1; ++step) {
      const int peer = context.rail_peer(context.staggered_node(step));
      const int bell = context.network().layout.sent_bell(epoch, peer);
      await(end, [&] {
        return read_bell(context, executor, bell) >= protocol::whole_calls(epoch) ||
               has_ended(context, peer, start);
      });
    }
  }
}

}  // namespace

void check_routes(const protocol::GroupContext& context, backend::Executor& executor) {
  executor.run(context, protocol::GreetArgs{}, {executor.stream(), nullptr, nullptr, true, 1});
  const auto end =
      Clock::now() + transport::patience_for_routes(std::chrono::nanoseconds(context.timeout_ns));
  for (int peer = 0; peer < context.ranks; ++peer) {
    if (!context.writes_to(peer)) continue;
    const auto greeted = [&] {
      return read_bell(context, executor, context.network().layout.greeting_bell(peer)) > 0;
    };
    await(end, greeted);
    if (greeted()) continue;
    throw transport::no_route(context, peer, "nothing came from it",
                              "check the NICs with ibstat, or name each rank's in SHUTTLE_NIC");
  }
}

void finish_traffic(const protocol::Context& context, backend::Executor& executor,
                    bool unreceived) noexcept {
  if (!context.spans_nodes()) return;
  // After a failure only the alarm is still of use to anyone.
  const bool failed = context.mailbox->failed_or_aborted();
  const auto end =
      Clock::now() + (failed ? std::chrono::milliseconds(500)
                             : transport::linger_for(std::chrono::nanoseconds(context.timeout_ns)));
  if (context.network().queue != nullptr) await_own_writes(context, end);
  try {
    if (unreceived && context.on_rails() && !context.eager())
      await_neighbours_rows(context, executor, end);
  } catch (const Failure&) {
    return;  // The device is lost.
  }
}

}  // namespace shuttle::runtime
