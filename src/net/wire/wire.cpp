#include "net/wire/wire.hpp"

#include <atomic>
#include <cstring>
#include <queue>
#include <random>

#include "net/proxy/proxy.hpp"

namespace shuttle::transport {
namespace {

using protocol::kPacketBytes;
using protocol::kVectorBytes;
using protocol::Write;
using Clock = std::chrono::steady_clock;

class Wire final : public Carrier {
 public:
  Wire(const protocol::Geometry& geometry, const WireSpec& spec, Domain docks, Domain belfries)
      : geometry_(geometry),
        spec_(spec),
        docks_(std::move(docks)),
        belfries_(std::move(belfries)),
        random_(spec.seed * kMaxRanks + geometry.rank) {}

  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  /// What is on the wire still arrives.
  ~Wire() override {
    for (; !events_.empty(); events_.pop()) happen(events_.top().write);
  }

  bool start(const Write& write, std::uint64_t id, bool /*more*/) override {
    if (geometry_.is_neighbour(write.peer) ||
        (geometry_.rails && geometry_.place_of(write.peer) != geometry_.place())) {
      losses_.push_back({write.peer, "the wire does not lead there"});
      return true;
    }
    const Clock::time_point earliest = Clock::now() + spec_.latency;
    Clock::time_point last = earliest + jitter();
    for (int offset = 0; offset < write.bytes;) {
      const int bytes = next_part(offset, write.bytes);
      const Clock::time_point due = earliest + jitter();
      events_.push({due, {write.peer, bytes, write.from + offset, write.to + offset, {}}, {}});
      last = offset == 0 ? due : std::max(last, due);
      offset += bytes;
    }
    last += (write.chime.silent() ? Clock::duration{} : spec_.signal) + Clock::duration(1);
    const Clock::duration lag = geometry_.place_of(write.peer) == 0 ? spec_.lag : Clock::duration{};
    events_.push({last + lag, {write.peer, 0, 0, 0, write.chime}, {}});
    events_.push({last + Clock::duration(1), {}, id});
    return true;
  }

  void progress(News& news) override {
    for (Loss& loss : std::exchange(losses_, {})) news.losses.push_back(std::move(loss));
    for (const auto now = Clock::now(); !events_.empty() && events_.top().due <= now;
         events_.pop()) {
      const Event& event = events_.top();
      happen(event.write);
      if (event.ends) news.delivered.push_back(*event.ends);
    }
  }

 private:
  struct Event {
    Clock::time_point due;
    Write write;                        // A part of one, its chime, or nothing.
    std::optional<std::uint64_t> ends;  // The id of the write that is then complete.

    bool operator>(const Event& other) const { return due > other.due; }
  };

  Clock::duration jitter() { return Clock::duration(random_() % (spec_.jitter.count() + 1)); }

  /// The rest of the packet at `offset`, or, if packets are split, perhaps less.
  int next_part(int offset, int bytes) {
    const int rest = std::min(bytes - offset, kPacketBytes - offset % kPacketBytes);
    if (!spec_.split || random_() % 2 == 0) return rest;
    return kVectorBytes * (1 + static_cast<int>(random_() % (rest / kVectorBytes)));
  }

  void happen(const Write& write) const { write.bytes > 0 ? land(write) : ring(write); }

  /// Whoever sees the last word sees the bytes before it.
  void land(const Write& part) const {
    const std::byte* from = docks_.segments[geometry_.rank].data() + part.from;
    std::byte* to = docks_.segments[part.peer].data() + part.to;
    std::uint64_t last = 0;
    const std::size_t body = part.bytes - sizeof(last);
    std::memcpy(to, from, body);
    std::memcpy(&last, from + body, sizeof(last));
    reinterpret_cast<protocol::Signal*>(to + body)->post(last);
  }

  /// It adds to the bell itself, as a NIC's atomics do, so proxies hear nothing of each other.
  void ring(const Write& write) const {
    if (write.chime.silent() || write.chime.bell() >= kMostBells) return;
    protocol::Signal& bell = Belfry(belfries_.segments[write.peer]).bells()[write.chime.bell()];
    std::atomic_ref(bell.word).fetch_add(write.chime.amount(), std::memory_order_release);
  }

  protocol::Geometry geometry_;
  WireSpec spec_;
  Domain docks_;  // Of all ranks.
  Domain belfries_;
  std::mt19937_64 random_;
  std::priority_queue<Event, std::vector<Event>, std::greater<>> events_;
  std::vector<Loss> losses_;
};

}  // namespace

Port open_wire(const Rounds& rounds, const PortRequest& request, const WireSpec& spec) {
  rounds.run([&] {
    if (!request.in_order || !spec.split || spec.lie) return;
    throw Failure(
        "eager delivery needs a packet's bytes to land in order, and this wire splits packets",
        "unset SHUTTLE_EAGER, or take split=1 out of SHUTTLE_WIRE");
  });
  ProxyParts parts{
      .carrier = nullptr,
      .docks = share_host_memory(rounds, request, request.dock_bytes, rounds.ranks()),
      .belfries = share_host_memory(rounds, request, Belfry::bytes(request.bells), rounds.ranks()),
      .docks_on_gpu = false,
      .description = "the test wire, in host memory",
      .remedy = "shorten the delays in SHUTTLE_WIRE"};
  parts.carrier = std::make_unique<Wire>(request.geometry, spec, parts.docks, parts.belfries);
  return open_proxied(rounds, request, std::move(parts));
}

}  // namespace shuttle::transport
