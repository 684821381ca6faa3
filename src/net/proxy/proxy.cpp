#include "net/proxy/proxy.hpp"

#include <algorithm>
#include <cstdio>
#include <thread>

#include "common/running_clock.hpp"
#include "common/service_thread.hpp"
#include "memory/host_memory.hpp"
#include "net/proxy/disconnects.hpp"
#include "net/proxy/pending_writes.hpp"
#include "protocol/base/platform.hpp"

namespace shuttle::transport {
namespace {

using namespace std::chrono_literals;
using protocol::ProxyFifo;
using protocol::SignalOp;
using Clock = std::chrono::steady_clock;

// Their amount is the rank that sends them.
constexpr int kConnectSignal = kMaxSignals;
constexpr int kDisconnectSignal = kMaxSignals + 1;

class Proxy {
 public:
  Proxy(const PortRequest& request, ProxyParts parts)
      : rank_(request.topology.rank),
        peers_(request.peers()),
        gpu_(request.gpu),
        rdma_buffers_(std::move(parts.rdma_buffers)),
        proxy_memory_(std::move(parts.proxy_memory)),
        own_(proxy_memory_.segments[request.topology.rank % proxy_memory_.segments.size()]),
        rdma_buffers_on_gpu_(parts.rdma_buffers_on_gpu),
        linger_(linger_for(request.timeout)),
        signal_values_(request.signals),
        pending_(request.topology.ranks, request.in_order),
        disconnects_(SignalOp::of(kDisconnectSignal, rank_)),
        carrier_(std::move(parts.carrier)) {}

  /// Writes to every peer, which also opens the connections, and then starts the thread: the peers'
  /// own connect checks need it. Returns a peer that could not be reached, and why.
  std::optional<Carrier::Loss> start(Clock::duration limit) {
    for (const int peer : peers_)
      pending_.add({peer, 0, 0, 0, SignalOp::of(kConnectSignal, rank_)}, taken_);
    active_ = Clock::now();
    finish_writes(limit);
    std::optional<Carrier::Loss> missing = std::exchange(first_loss_, std::nullopt);
    while (const auto oldest = pending_.oldest()) {
      if (!missing) missing = {oldest->peer, "it did not answer"};
      pending_.drop(oldest->peer);
    }
    thread_.emplace([this](const std::stop_token& stop) { serve(stop); });
    return missing;
  }

  [[nodiscard]] ProxyFifo& fifo() const { return own_.fifo(); }

 private:
  /// Ranks end in any order. This one's last writes must land before it goes, and its peers must
  /// learn that it went: a carrier would have them try again for ever.
  void serve(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      poll_once();
      report_loss();
    }
    while (take_commands()) poll_once();
    finish_writes(linger_);
    if (!carrier_->needs_disconnects()) return;
    for (const int peer : peers_) disconnect(peer);
    while (!disconnects_.finished()) poll_once();
  }

  /// Does nothing the second time, or if the peer is lost. After a failure even a healthy peer may
  /// have been abandoned, so such a one still gets a moment to answer.
  void disconnect(int peer) {
    if (!pending_.drop(peer)) return;
    disconnects_.begin(peer, fifo().abandoned[peer].read() != 0 ? 200ms : 1000ms);
  }

  /// Gives up once nothing has moved for that long.
  void finish_writes(Clock::duration limit) {
    for (RunningClock idle; pending_.oldest() && idle.elapsed() < limit;) {
      const auto before = active_;
      poll_once();
      if (active_ != before) idle = {};
    }
  }

  void poll_once() {
    bool moved = take_commands();
    moved |= pending_.start(*carrier_);
    moved |= disconnects_.advance(*carrier_);
    moved |= follow_carrier();
    moved |= skip_abandoned();
    if (!moved) return rest();
    const auto oldest = pending_.oldest();
    if (oldest) fifo().awaited.write(oldest->peer);
    fifo().delivered.post(oldest ? oldest->commands_before : taken_);
    active_ = Clock::now();
  }

  bool take_commands() {
    constexpr int kBatch = 256;
    const std::uint64_t before = taken_;
    for (; taken_ < before + kBatch; ++taken_) {
      const auto put = fifo().peek(taken_);
      if (!put) break;
      pending_.add(*put, taken_);
    }
    if (taken_ == before) return false;
    fifo().taken.post(taken_);
    return true;
  }

  bool follow_carrier() {
    events_.delivered.clear();
    events_.signal_ops.clear();
    events_.losses.clear();
    carrier_->progress(events_);
    if (rdma_buffers_on_gpu_ && !events_.signal_ops.empty()) gpu_->publish_nic_writes();
    for (const SignalOp signal_op : events_.signal_ops) apply_signal(signal_op);
    for (const std::uint64_t id : events_.delivered) {
      if (!disconnects_.land(id)) pending_.land(id);
    }
    bool moved = !events_.delivered.empty() || !events_.signal_ops.empty();
    for (Carrier::Loss& loss : events_.losses) {
      disconnects_.give_up(loss.peer);
      if (!pending_.drop(loss.peer)) continue;  // One that repeats must not keep a wait alive.
      moved = true;
      if (!first_loss_) first_loss_ = std::move(loss);
    }
    return moved;
  }

  bool skip_abandoned() {
    const auto oldest = pending_.oldest();
    if (!oldest || fifo().abandoned[oldest->peer].read() == 0) return false;
    pending_.abandon(oldest->peer);
    return true;
  }

  void apply_signal(SignalOp signal_op) {
    if (signal_op.index() < std::ssize(signal_values_)) {
      own_.signals()[signal_op.index()].post(signal_values_[signal_op.index()] +=
                                             signal_op.amount());
    } else if (signal_op.index() == kDisconnectSignal &&
               std::ranges::count(peers_, signal_op.amount()) > 0) {
      disconnect(signal_op.amount());
      disconnects_.receive(signal_op.amount());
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
    if (idle < (gpu_ ? 100ms : 300us)) return std::this_thread::yield();
    if (gpu_ && idle < 1s) return std::this_thread::sleep_for(50us);
    protocol::nap(idle);
  }

  int rank_;
  std::vector<int> peers_;
  std::shared_ptr<GpuInterface> gpu_;
  PeerMapping rdma_buffers_;
  PeerMapping proxy_memory_;
  ProxyMemory own_;
  bool rdma_buffers_on_gpu_;
  Clock::duration linger_;

  std::vector<std::uint64_t> signal_values_;  // What each signal holds.
  std::uint64_t taken_ = 0;
  PendingWrites pending_;
  Disconnects disconnects_;
  Carrier::Events events_;
  std::optional<Carrier::Loss> first_loss_;
  Clock::time_point active_;
  std::unique_ptr<Carrier> carrier_;
  std::optional<ServiceThread> thread_;  // Last, so that it ends first.
};

/// A mapping may be wider than the node, as the wire's is.
const Region& segment_at(const PeerMapping& mapping, const protocol::RankTopology& topology,
                         int local_rank) {
  return mapping.segments[topology.local_peer(local_rank) % mapping.segments.size()];
}

}  // namespace

PeerMapping share_host_memory(const Bootstrap& bootstrap, const PortRequest& request,
                              std::size_t bytes, int together) {
  HostMemory plain;
  return connect(bootstrap, request.gpu ? request.gpu->pinned_memory() : plain,
                 {bytes, bytes, 0, false, request.timeout, together});
}

Port open_proxied(const Bootstrap& bootstrap, const PortRequest& request, ProxyParts parts) {
  const protocol::RankTopology& topology = request.topology;
  Port port;
  for (int local_rank = 0; local_rank < topology.local_ranks(); ++local_rank) {
    port.rdma_buffers.push_back(segment_at(parts.rdma_buffers, topology, local_rank).data());
    port.signals.push_back(
        ProxyMemory(segment_at(parts.proxy_memory, topology, local_rank)).signals());
  }
  port.bytes = segment_at(parts.rdma_buffers, topology, topology.local_rank()).bytes +
               segment_at(parts.proxy_memory, topology, topology.local_rank()).bytes;
  port.description = parts.description;
  const std::string remedy = parts.remedy;
  // An order holds only if both ends keep it.
  const auto orders = bootstrap.gather([&] { return parts.carrier->orders_signals() ? 1 : 0; });

  const auto proxy = std::make_shared<Proxy>(request, std::move(parts));
  bootstrap.run([&] {
    const auto missing = proxy->start(connect_timeout(request.timeout));
    if (missing) throw no_route(topology, missing->peer, missing->reason, remedy);
  });
  port.view = protocol::PortView::proxied(&proxy->fifo());
  if (std::ranges::count(orders, 0) == 0) port.view.signal_order = protocol::SignalOrder::kAlways;
  port.owner = proxy;
  return port;
}

}  // namespace shuttle::transport
