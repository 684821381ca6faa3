#include "net/wire/port.hpp"

#include <atomic>
#include <cstring>
#include <queue>
#include <random>

#include "common/environment.hpp"
#include "net/proxy/proxy.hpp"

namespace shuttle::transport::wire {
namespace {

using protocol::kPacketBytes;
using protocol::kVectorBytes;
using protocol::Put;
using Clock = std::chrono::steady_clock;

struct WireSpec {
  std::uint64_t seed = 0;
  std::chrono::nanoseconds latency{};
  std::chrono::nanoseconds jitter{};  // The most that is added to it, for each packet.
  std::chrono::nanoseconds signal{};  // From a put's last packet to its signal.
  // From then, when the sender is told, until the signal reaches a node's first rank.
  std::chrono::nanoseconds lag{};
  bool split = false;    // Whether the parts of a packet land in any order.
  bool lie = false;      // Whether it denies that.
  bool ordered = false;  // Whether a signal also waits for the earlier puts to its peer.
};

bool apply(WireSpec& spec, std::string_view name, double value) {
  constexpr double kMaxMicroseconds = 1e9;
  const std::chrono::nanoseconds time(
      static_cast<std::int64_t>(std::min(value, kMaxMicroseconds) * 1e3));
  if (name == "seed") {
    spec.seed = static_cast<std::uint64_t>(std::min(value, 1e15));
  } else if (name == "latency") {
    spec.latency = time;
  } else if (name == "jitter") {
    spec.jitter = time;
  } else if (name == "signal") {
    spec.signal = time;
  } else if (name == "lag") {
    spec.lag = time;
  } else if (name == "split") {
    spec.split = value != 0;
  } else if (name == "lie") {
    spec.lie = value != 0;
  } else if (name == "ordered") {
    spec.ordered = value != 0;
  } else {
    return false;
  }
  return true;
}

WireSpec wire_from_environment() {
  WireSpec spec;
  for (const std::string& item : items_of(variable("SHUTTLE_WIRE").value_or(""))) {
    const std::size_t equals = item.find('=');
    const auto value =
        equals == std::string::npos ? std::nullopt : plain_number(trimmed(item.substr(equals + 1)));
    if (value && apply(spec, trimmed(item.substr(0, equals)), *value)) continue;
    throw Failure(
        concat("SHUTTLE_WIRE has '", item, "'"),
        "give numbers for any of seed, latency, jitter, signal, lag, split, lie and ordered, as in "
        "seed=1,jitter=50");
  }
  return spec;
}

class Wire final : public Carrier {
 public:
  Wire(const protocol::RankTopology& topology, const WireSpec& spec, PeerMapping rdma_buffers,
       PeerMapping proxy_memory)
      : topology_(topology),
        spec_(spec),
        rdma_buffers_(std::move(rdma_buffers)),
        proxy_memory_(std::move(proxy_memory)),
        landed_(topology.ranks),
        random_(spec.seed * kMaxRanks + topology.rank) {}

  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  /// What is on the wire still arrives.
  ~Wire() override {
    for (; !events_.empty(); events_.pop()) happen(events_.top().put);
  }

  bool start(const Put& put, std::uint64_t id, bool /*more*/) override {
    if (topology_.same_node(put.peer) ||
        (topology_.rails && topology_.local_rank_of(put.peer) != topology_.local_rank())) {
      losses_.push_back({put.peer, "the wire does not lead there"});
      return true;
    }
    const Clock::time_point earliest = Clock::now() + spec_.latency;
    Clock::time_point last = earliest + jitter();
    for (int offset = 0; offset < put.bytes;) {
      const int bytes = next_part(offset, put.bytes);
      const Clock::time_point due = earliest + jitter();
      events_.push({due, {put.peer, bytes, put.from + offset, put.to + offset, {}}, {}});
      last = offset == 0 ? due : std::max(last, due);
      offset += bytes;
    }
    if (spec_.ordered) {
      landed_[put.peer] = std::max(landed_[put.peer], last);
      if (!put.signal_op.empty()) last = landed_[put.peer];
    }
    last += (put.signal_op.empty() ? Clock::duration{} : spec_.signal) + Clock::duration(1);
    const Clock::duration lag =
        topology_.local_rank_of(put.peer) == 0 ? spec_.lag : Clock::duration{};
    events_.push({last + lag, {put.peer, 0, 0, 0, put.signal_op}, {}});
    events_.push({last + Clock::duration(1), {}, id});
    return true;
  }

  void progress(Events& events) override {
    for (Loss& loss : std::exchange(losses_, {})) events.losses.push_back(std::move(loss));
    for (const auto now = Clock::now(); !events_.empty() && events_.top().due <= now;
         events_.pop()) {
      const Event& event = events_.top();
      happen(event.put);
      if (event.ends) events.delivered.push_back(*event.ends);
    }
  }

  [[nodiscard]] bool orders_signals() const override { return spec_.ordered; }

 private:
  struct Event {
    Clock::time_point due;
    Put put;                            // A part of one, its signal, or nothing.
    std::optional<std::uint64_t> ends;  // The id of the put that is then complete.

    bool operator>(const Event& other) const { return due > other.due; }
  };

  Clock::duration jitter() { return Clock::duration(random_() % (spec_.jitter.count() + 1)); }

  /// The rest of the packet at `offset`, or, if packets are split, perhaps less.
  int next_part(int offset, int bytes) {
    const int rest = std::min(bytes - offset, kPacketBytes - offset % kPacketBytes);
    if (!spec_.split || random_() % 2 == 0) return rest;
    return kVectorBytes * (1 + static_cast<int>(random_() % (rest / kVectorBytes)));
  }

  void happen(const Put& put) const { put.bytes > 0 ? land(put) : apply_signal(put); }

  /// Whoever sees the last word sees the bytes before it.
  void land(const Put& part) const {
    const std::byte* from = rdma_buffers_.segments[topology_.rank].data() + part.from;
    std::byte* to = rdma_buffers_.segments[part.peer].data() + part.to;
    std::uint64_t last = 0;
    const std::size_t body = part.bytes - sizeof(last);
    std::memcpy(to, from, body);
    std::memcpy(&last, from + body, sizeof(last));
    reinterpret_cast<protocol::Signal*>(to + body)->post(last);
  }

  /// It adds to the signal itself, as a NIC's atomics do, so proxies hear nothing of each other.
  void apply_signal(const Put& put) const {
    if (put.signal_op.empty() || put.signal_op.index() >= kMaxSignals) return;
    protocol::Signal& signal =
        ProxyMemory(proxy_memory_.segments[put.peer]).signals()[put.signal_op.index()];
    std::atomic_ref(signal.word).fetch_add(put.signal_op.amount(), std::memory_order_release);
  }

  protocol::RankTopology topology_;
  WireSpec spec_;
  PeerMapping rdma_buffers_;  // Of all ranks.
  PeerMapping proxy_memory_;
  std::vector<Clock::time_point> landed_;  // By peer: when its puts so far will have.
  std::mt19937_64 random_;
  std::priority_queue<Event, std::vector<Event>, std::greater<>> events_;
  std::vector<Loss> losses_;
};

}  // namespace

Port open(const Bootstrap& bootstrap, const PortRequest& request) {
  WireSpec spec;
  bootstrap.run([&] {
    spec = wire_from_environment();
    if (!request.in_order || !spec.split || spec.lie) return;
    throw Failure(
        "eager delivery needs a packet's bytes to land in order, and this wire splits packets",
        "unset SHUTTLE_EAGER, or take split=1 out of SHUTTLE_WIRE");
  });
  ProxyParts parts{
      .carrier = nullptr,
      .rdma_buffers = share_host_memory(bootstrap, request, request.rdma_bytes, bootstrap.ranks()),
      .proxy_memory = share_host_memory(bootstrap, request, ProxyMemory::bytes(request.signals),
                                        bootstrap.ranks()),
      .rdma_buffers_on_gpu = false,
      .description = "the test wire, in host memory",
      .remedy = "shorten the delays in SHUTTLE_WIRE"};
  parts.carrier =
      std::make_unique<Wire>(request.topology, spec, parts.rdma_buffers, parts.proxy_memory);
  return open_proxied(bootstrap, request, std::move(parts));
}

}  // namespace shuttle::transport::wire
