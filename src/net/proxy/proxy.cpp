#include "net/proxy/proxy.hpp"

#include <algorithm>
#include <cstdio>
#include <thread>

#include "common/running_clock.hpp"
#include "common/service_thread.hpp"
#include "memory/host_memory.hpp"
#include "net/proxy/pending_writes.hpp"
#include "protocol/base/platform.hpp"

namespace shuttle::transport {
namespace {

using namespace std::chrono_literals;
using protocol::Chime;
using protocol::Queue;
using Clock = std::chrono::steady_clock;

// Their amount is the rank that rings them.
constexpr int kGreetingBell = kMostBells;
constexpr int kFarewellBell = kMostBells + 1;

class Proxy {
 public:
  Proxy(const PortRequest& request, ProxyParts parts)
      : rank_(request.geometry.rank),
        peers_(request.peers()),
        accelerator_(request.accelerator),
        docks_(std::move(parts.docks)),
        belfries_(std::move(parts.belfries)),
        own_(belfries_.segments[request.geometry.rank % belfries_.segments.size()]),
        docks_on_gpu_(parts.docks_on_gpu),
        linger_(linger_for(request.timeout)),
        rung_(request.bells),
        backlog_(request.geometry.ranks),
        carrier_(std::move(parts.carrier)) {}

  /// Writes to every peer, which also opens the connections, and then starts the thread: the peers'
  /// own greetings need it. Returns a peer that could not be reached, and why.
  std::optional<Carrier::Loss> start(Clock::duration patience) {
    tell_peers(kGreetingBell);
    finish_writes(patience);
    std::optional<Carrier::Loss> missing = std::exchange(first_loss_, std::nullopt);
    while (const auto oldest = backlog_.oldest()) {
      if (!missing) missing = {oldest->peer, "it did not answer"};
      backlog_.abandon(oldest->peer);
    }
    thread_.emplace([this](const std::stop_token& stop) { serve(stop); });
    return missing;
  }

  [[nodiscard]] Queue& queue() const { return own_.queue(); }

 private:
  /// Ranks end in any order. This one's last writes must land before it goes, and its peers must
  /// learn that it went: a carrier would have them try again for ever.
  void serve(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      turn();
      report_loss();
    }
    while (take_commands()) turn();
    finish_writes(linger_);
    tell_peers(kFarewellBell);
    finish_writes(1s);
  }

  void tell_peers(int bell) {
    for (const int peer : peers_) backlog_.add({peer, 0, 0, 0, Chime::of(bell, rank_)}, taken_);
    active_ = Clock::now();
  }

  /// Gives up once nothing has moved for that long.
  void finish_writes(Clock::duration patience) {
    for (RunningClock idle; backlog_.oldest() && idle.elapsed() < patience;) {
      const auto before = active_;
      turn();
      if (active_ != before) idle = {};
    }
  }

  void turn() {
    bool moved = take_commands();
    moved |= backlog_.start(*carrier_);
    moved |= follow_carrier();
    moved |= pass_over_excused();
    if (!moved) return rest();
    const auto oldest = backlog_.oldest();
    if (oldest) queue().awaited.write(oldest->peer);
    queue().delivered.post(oldest ? oldest->commands_before : taken_);
    active_ = Clock::now();
  }

  bool take_commands() {
    constexpr int kBatch = 256;
    const std::uint64_t before = taken_;
    for (; taken_ < before + kBatch; ++taken_) {
      const auto write = queue().peek(taken_);
      if (!write) break;
      backlog_.add(*write, taken_);
    }
    if (taken_ == before) return false;
    queue().taken.post(taken_);
    return true;
  }

  bool follow_carrier() {
    news_.delivered.clear();
    news_.chimes.clear();
    news_.losses.clear();
    carrier_->progress(news_);
    if (docks_on_gpu_ && !news_.chimes.empty()) accelerator_->publish_nic_writes();
    for (const Chime chime : news_.chimes) ring(chime);
    for (const std::uint64_t id : news_.delivered) backlog_.land(id);
    bool moved = !news_.delivered.empty() || !news_.chimes.empty();
    for (Carrier::Loss& loss : news_.losses) {
      if (!backlog_.abandon(loss.peer)) continue;  // One that repeats must not keep a wait alive.
      moved = true;
      if (!first_loss_) first_loss_ = std::move(loss);
    }
    return moved;
  }

  bool pass_over_excused() {
    const auto oldest = backlog_.oldest();
    if (!oldest || queue().excused[oldest->peer].read() == 0) return false;
    backlog_.excuse(oldest->peer);
    return true;
  }

  void ring(Chime chime) {
    if (chime.bell() < std::ssize(rung_)) {
      own_.bells()[chime.bell()].post(rung_[chime.bell()] += chime.amount());
    } else if (chime.bell() == kFarewellBell && std::ranges::count(peers_, chime.amount()) > 0) {
      backlog_.abandon(chime.amount());
    }
  }

  /// The calls that need the peer will time out; this says why.
  void report_loss() {
    if (!first_loss_) return;
    const std::string line = concat("shuttle: rank ", rank_, ": warning: the network lost rank ",
                                    first_loss_->peer, ": ", first_loss_->reason, "\n");
    std::ignore = std::fputs(line.c_str(), stderr);
    first_loss_.reset();
  }

  /// Beside a GPU it keeps its core through the gaps of a model's step. A CPU rank needs that core.
  void rest() const {
    const auto idle = Clock::now() - active_;
    if (idle < (accelerator_ ? 100ms : 300us)) return std::this_thread::yield();
    if (accelerator_ && idle < 1s) return std::this_thread::sleep_for(50us);
    protocol::nap(idle);
  }

  int rank_;
  std::vector<int> peers_;
  std::shared_ptr<Accelerator> accelerator_;
  Domain docks_;
  Domain belfries_;
  Belfry own_;
  bool docks_on_gpu_;
  Clock::duration linger_;

  std::vector<std::uint64_t> rung_;  // What each bell holds.
  std::uint64_t taken_ = 0;
  Backlog backlog_;
  Carrier::News news_;
  std::optional<Carrier::Loss> first_loss_;
  Clock::time_point active_;
  std::unique_ptr<Carrier> carrier_;
  std::optional<Service> thread_;  // Last, so that it ends first.
};

/// A domain may be wider than the node.
const Region& at_place(const Domain& domain, const protocol::Geometry& geometry, int place) {
  return domain.segments[geometry.neighbour(place) % domain.segments.size()];
}

}  // namespace

Domain share_host_memory(const Rounds& rounds, const PortRequest& request, std::size_t bytes,
                         int together) {
  HostMemory plain;
  return connect(rounds, request.accelerator ? request.accelerator->pinned_memory() : plain,
                 {bytes, bytes, 0, false, request.timeout, together});
}

Port open_proxied(const Rounds& rounds, const PortRequest& request, ProxyParts parts) {
  const protocol::Geometry& geometry = request.geometry;
  Port port;
  for (int place = 0; place < geometry.neighbours(); ++place) {
    port.docks.push_back(at_place(parts.docks, geometry, place).data());
    port.bells.push_back(Belfry(at_place(parts.belfries, geometry, place)).bells());
  }
  port.bytes = at_place(parts.docks, geometry, geometry.place()).bytes +
               at_place(parts.belfries, geometry, geometry.place()).bytes;
  port.description = parts.description;
  const std::string remedy = parts.remedy;

  const auto proxy = std::make_shared<Proxy>(request, std::move(parts));
  rounds.run([&] {
    const auto missing = proxy->start(patience_for_routes(request.timeout));
    if (missing) throw no_route(geometry, missing->peer, missing->reason, remedy);
  });
  port.queue = &proxy->queue();
  port.owner = proxy;
  return port;
}

}  // namespace shuttle::transport
