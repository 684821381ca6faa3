#include "runtime/setup/drain.hpp"

#include <algorithm>
#include <bit>
#include <chrono>
#include <optional>
#include <utility>

#include "common/failure.hpp"
#include "common/running_clock.hpp"
#include "net/port.hpp"
#include "protocol/base/platform.hpp"

namespace shuttle::runtime {
namespace {

using namespace std::chrono_literals;
using protocol::Finding;
using std::chrono::nanoseconds;

/// Several waits that have one deadline between them.
class Waits {
 public:
  explicit Waits(nanoseconds longest) : longest_(longest) {}

  template <typename Done>
  void await(Done done) {
    const nanoseconds start = elapsed();
    while (!done() && elapsed() < longest_) protocol::nap(elapsed() - start);
  }
  nanoseconds elapsed() { return clock_.elapsed(); }

 private:
  nanoseconds longest_;
  transport::RunningClock clock_;
};

/// One of this rank's. A proxy's are in host memory.
std::uint64_t read_bell(const protocol::Context& context, backend::Executor& executor, int number) {
  protocol::Signal& bell = context.network().bells[context.place()][number];
  if (context.network().queue != nullptr) return bell.read();
  std::uint64_t value = 0;
  executor.read(&value, &bell, sizeof(value));
  return value;
}

/// Has the watchdog ask after a peer, as a stage's long wait does.
Finding ask_after(const protocol::Context& context, int peer, nanoseconds waited,
                  std::uint64_t position = 0,
                  protocol::Operation operation = protocol::Operation::kPlan) {
  if (waited < 10ms) return Finding::kUnknown;
  context.mailbox->late[peer].write(std::bit_cast<std::uint64_t>(protocol::Lateness{
      static_cast<std::uint32_t>(waited / 10ms), static_cast<std::uint16_t>(position), operation,
      protocol::Phase::kDelivery}));
  const auto verdict = std::bit_cast<protocol::Verdict>(context.mailbox->verdicts[peer].read());
  return verdict.culprit == peer ? verdict.finding : Finding::kUnknown;
}

bool all_landed(protocol::Queue& queue) {
  const std::uint64_t taken = queue.taken.read();
  return !queue.peek(taken) && queue.delivered.reached(taken);
}

/// That of the rank's last call.
std::uint64_t read_position(const protocol::Context& context, backend::Executor& executor) {
  std::uint64_t epoch = 0;
  std::uint64_t sent = 0;
  executor.read(&epoch, &context.state().epoch, sizeof(epoch));
  executor.read(&sent, &context.state().sent, sizeof(sent));
  return epoch + sent;
}

/// Whatever is left at the end, the proxy need not wait for again.
void await_last_writes(const protocol::Context& context, Waits& waits) {
  protocol::Queue& queue = *context.network().queue;
  waits.await([&] {
    if (all_landed(queue)) return true;
    const auto peer = static_cast<int>(queue.awaited.read());
    if (ask_after(context, peer, waits.elapsed()) == Finding::kEnded) queue.excused[peer].write(1);
    return false;
  });
  if (all_landed(queue)) return;
  for (protocol::Notice& excused : queue.excused) excused.write(1);
}

/// On rails, a receive would have waited for the rows that land here for the neighbours.
void await_neighbours_rows(const protocol::Context& context, backend::Executor& executor,
                           Waits& waits) {
  std::uint64_t sent = 0;
  executor.read(&sent, &context.state().sent, sizeof(sent));
  for (std::uint64_t epoch = std::max<std::uint64_t>(sent, 2) - 1; epoch <= sent; ++epoch) {
    for (int step = 0; step < context.nodes() - 1; ++step) {
      const int peer = context.rail_peer(context.staggered_node(step));
      const int bell = context.network().layout.sent_bell(epoch, peer);
      waits.await([&] {
        return read_bell(context, executor, bell) >= protocol::whole_calls(epoch) ||
               ask_after(context, peer, waits.elapsed()) == Finding::kEnded;
      });
    }
  }
}

}  // namespace

void check_routes(const protocol::GroupContext& context, backend::Executor& executor) {
  executor.run(context, protocol::GreetArgs{}, {executor.stream(), nullptr, nullptr, true, 1});
  Waits waits(transport::patience_for_routes(nanoseconds(context.timeout_ns)));
  for (int peer = 0; peer < context.ranks; ++peer) {
    if (!context.writes_to(peer)) continue;
    const auto greeted = [&] {
      return read_bell(context, executor, context.network().layout.greeting_bell(peer)) > 0;
    };
    waits.await(greeted);
    if (greeted()) continue;
    throw transport::no_route(context, peer, "nothing came from it",
                              "check the NICs with ibstat, or name each rank's in SHUTTLE_NIC");
  }
}

std::vector<protocol::MaskArgs> await_delivery_on_host(const protocol::Context& context,
                                                       backend::Executor& executor,
                                                       protocol::Operation last) {
  constexpr auto kGrace = 550ms;  // For the watchdog to find out what has become of the peer.
  std::vector<protocol::MaskArgs> losses;
  if (!context.spans_nodes() || context.network().queue == nullptr) return losses;
  protocol::Queue& queue = *context.network().queue;
  const nanoseconds timeout(context.timeout_ns);
  transport::RunningClock clock;
  std::optional<std::uint64_t> position;
  std::uint64_t delivered = 0;
  for (std::uint64_t polls = 0; !all_landed(queue) && !context.mailbox->failed_or_aborted();) {
    const std::uint64_t before = std::exchange(delivered, queue.delivered.read());
    if (delivered != before) clock = {};
    const nanoseconds waited = clock.elapsed();
    if (waited < 5ms) {
      protocol::back_off(std::min<std::uint64_t>(++polls, protocol::kPollsBeforeSleep));
      continue;
    }
    protocol::nap(waited);
    if (waited < nanoseconds(protocol::kLongWaitNanos)) continue;

    protocol::Interruptible::look_up();
    if (!position) position = read_position(context, executor);
    const auto peer = static_cast<int>(queue.awaited.read());
    const Finding finding = ask_after(context, peer, waited, *position, last);
    const bool known = finding == Finding::kSilent || finding == Finding::kLate;
    const bool expired = waited >= timeout + (known ? 0ms : kGrace);
    if (finding != Finding::kEnded && !expired) continue;
    // A proxy that had been told to pass over these writes, and has not, is stuck.
    const bool stuck = queue.excused[peer].read() != 0 && waited >= timeout + 2 * kGrace;
    if (stuck) throw Failure("this rank's proxy thread is stuck", "make a new communicator");
    if (finding != Finding::kEnded && queue.excused[peer].read() == 0) {
      losses.push_back({.action = protocol::MaskArgs::kLose,
                        .peer = peer,
                        .operation = last,
                        .finding = finding});
      if (!context.masks || !protocol::is_low_latency(last)) break;
    }
    queue.excused[peer].write(1);
  }
  return losses;
}

void finish_traffic(const protocol::Context& context, backend::Executor& executor,
                    bool unreceived) noexcept {
  if (!context.spans_nodes()) return;
  // After a failure only the alarm is still of use to anyone.
  const bool failed = context.mailbox->failed_or_aborted();
  Waits waits(failed ? 500ms : transport::linger_for(nanoseconds(context.timeout_ns)));
  if (context.network().queue != nullptr) await_last_writes(context, waits);
  try {
    if (unreceived && context.on_rails() && !context.eager())
      await_neighbours_rows(context, executor, waits);
  } catch (const Failure&) {
    return;  // The device is lost.
  }
}

}  // namespace shuttle::runtime
