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
using protocol::PeerState;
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

/// One of this rank's.
std::uint64_t read_signal(const protocol::GroupContext& context, backend::Executor& executor,
                          int number) {
  protocol::Signal& signal = context.network().signals[context.local_rank()][number];
  if (context.network().port.signals_in_host_memory) return signal.read();
  std::uint64_t value = 0;
  executor.read(&value, &signal, sizeof(value));
  return value;
}

/// Has the watchdog ask after a peer, as a stage's long wait does.
PeerState ask_after(const protocol::GroupContext& context, int peer, nanoseconds waited,
                    std::uint64_t position = 0,
                    protocol::Operation operation = protocol::Operation::kPlan) {
  if (waited < 10ms) return PeerState::kUnknown;
  context.host_status->wait_reports[peer].write(std::bit_cast<std::uint64_t>(protocol::WaitReport{
      static_cast<std::uint32_t>(waited / 10ms), static_cast<std::uint16_t>(position), operation,
      protocol::Phase::kDelivery}));
  const auto blame = std::bit_cast<protocol::Blame>(context.host_status->blames[peer].read());
  return blame.culprit == peer ? blame.peer_state : PeerState::kUnknown;
}

bool all_landed(protocol::ProxyFifo& fifo) {
  const std::uint64_t taken = fifo.taken.read();
  return !fifo.peek(taken) && fifo.delivered.reached(taken);
}

/// That of the rank's last call.
std::uint64_t read_position(const protocol::GroupContext& context, backend::Executor& executor) {
  std::uint64_t epoch = 0;
  std::uint64_t sent = 0;
  executor.read(&epoch, &context.state().epoch, sizeof(epoch));
  executor.read(&sent, &context.state().sent, sizeof(sent));
  return epoch + sent;
}

/// Whatever is left at the end, the proxy need not wait for again.
void await_last_writes(const protocol::GroupContext& context, Waits& waits) {
  protocol::ProxyFifo& fifo = context.network().port.fifo();
  waits.await([&] {
    if (all_landed(fifo)) return true;
    const auto peer = static_cast<int>(fifo.awaited.read());
    if (ask_after(context, peer, waits.elapsed()) == PeerState::kEnded)
      fifo.abandoned[peer].write(1);
    return false;
  });
  if (all_landed(fifo)) return;
  for (protocol::RelaxedWord& abandoned : fifo.abandoned) abandoned.write(1);
}

/// On rails, a receive would have waited for the rows that land here for the local peers.
void await_local_peers_rows(const protocol::GroupContext& context, backend::Executor& executor,
                            Waits& waits) {
  std::uint64_t sent = 0;
  executor.read(&sent, &context.state().sent, sizeof(sent));
  for (std::uint64_t epoch = std::max<std::uint64_t>(sent, 2) - 1; epoch <= sent; ++epoch) {
    for (int step = 0; step < context.nodes() - 1; ++step) {
      const int peer = context.rail_peer(context.staggered_node(step));
      const int signal = context.network().layout.sent_signal(epoch, peer);
      waits.await([&] {
        return read_signal(context, executor, signal) >= protocol::whole_calls(epoch) ||
               ask_after(context, peer, waits.elapsed()) == PeerState::kEnded;
      });
    }
  }
}

}  // namespace

void check_connections(const protocol::GroupContext& context, backend::Executor& executor) {
  executor.run(context, protocol::ConnectCheckArgs{}, {.stream = executor.stream()}, 1);
  Waits waits(transport::connect_timeout(nanoseconds(context.timeout_ns)));
  for (int peer = 0; peer < context.ranks; ++peer) {
    if (!context.writes_to(peer)) continue;
    const auto connected = [&] {
      return read_signal(context, executor, context.network().layout.connect_signal(peer)) > 0;
    };
    waits.await(connected);
    if (connected()) continue;
    throw transport::no_route(context, peer, "nothing came from it",
                              "check the NICs with ibstat, or name each rank's in SHUTTLE_NIC");
  }
}

std::vector<protocol::MaskArgs> await_delivery_on_host(const protocol::GroupContext& context,
                                                       backend::Executor& executor,
                                                       protocol::Operation last) {
  constexpr nanoseconds kGrace(protocol::kRemoteGraceNanos);
  std::vector<protocol::MaskArgs> losses;
  if (!context.spans_nodes() || !context.network().port.has_proxy) return losses;
  protocol::ProxyFifo& fifo = context.network().port.fifo();
  const nanoseconds timeout(context.timeout_ns);
  transport::RunningClock clock;
  std::optional<std::uint64_t> position;
  std::uint64_t delivered = 0;
  for (std::uint64_t polls = 0; !all_landed(fifo) && !context.host_status->failed_or_aborted();) {
    const std::uint64_t before = std::exchange(delivered, fifo.delivered.read());
    if (delivered != before) clock = {};
    const nanoseconds waited = clock.elapsed();
    if (waited < 5ms) {
      protocol::back_off(std::min<std::uint64_t>(++polls, protocol::kPollsBeforeSleep));
      continue;
    }
    protocol::nap(waited);
    if (waited < nanoseconds(protocol::kLongWaitNanos)) continue;

    protocol::Interruptible::poll();
    if (!position) position = read_position(context, executor);
    const auto peer = static_cast<int>(fifo.awaited.read());
    const PeerState peer_state = ask_after(context, peer, waited, *position, last);
    const bool known = peer_state == PeerState::kSilent || peer_state == PeerState::kLate;
    const bool expired = waited >= timeout + (known ? 0ns : kGrace);
    if (peer_state != PeerState::kEnded && !expired) continue;
    // A proxy that had been told to abandon these puts, and has not, is stuck.
    const bool stuck = fifo.abandoned[peer].read() != 0 && waited >= timeout + 2 * kGrace;
    if (stuck) throw Failure("this rank's proxy thread is stuck", "make a new communicator");
    if (peer_state != PeerState::kEnded && fifo.abandoned[peer].read() == 0) {
      losses.push_back({.action = protocol::MaskArgs::kLose,
                        .peer = peer,
                        .operation = last,
                        .peer_state = peer_state});
      if (!context.masks || !protocol::is_low_latency(last)) break;
    }
    fifo.abandoned[peer].write(1);
  }
  return losses;
}

void drain_network(const protocol::GroupContext& context, backend::Executor& executor,
                   bool unreceived) noexcept {
  if (!context.spans_nodes()) return;
  // After a failure only the abort message is still of use to anyone.
  const bool failed = context.host_status->failed_or_aborted();
  Waits waits(failed ? 500ms : transport::linger_for(nanoseconds(context.timeout_ns)));
  if (context.network().port.has_proxy) await_last_writes(context, waits);
  try {
    if (unreceived && context.on_rails() && !context.flagged_packets())
      await_local_peers_rows(context, executor, waits);
  } catch (const Failure&) {
    return;  // The device is lost.
  }
}

}  // namespace shuttle::runtime
