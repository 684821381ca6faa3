// A port that keeps only the promises of protocol/state/net_command.hpp. Puts and their parts land
// late and in any order, and read their source as they land. A put's signal is raised some time
// after its own bytes have landed and, if the port always orders signals, those of earlier puts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

#include "protocol/state/context.hpp"
#include "schedule/copy.hpp"
#include "schedule/failure.hpp"
#include "schedule/scheduler.hpp"

namespace shuttle::test::schedule {

/// The puts from one rank to another.
class Wire final : public Actor {
 public:
  Wire(Scheduler& scheduler, const protocol::GroupContext& source,
       const protocol::GroupContext& target)
      : Actor(source.rank), scheduler_(scheduler), source_(source), target_(target) {
    peer = target.rank;
    carries = true;
  }

  void add(std::uint64_t number, const protocol::Put& put) {
    const protocol::NetworkView& network = source_.network();
    if (!source_.writes_to(peer) || put.signal_op.index() >= network.layout.signals() ||
        std::max(put.from, put.to) + put.bytes > network.layout.bytes()) {
      fail(concat("rank ", rank, " made a write to rank ", peer, " that no port could"));
    }
    Flight& flight =
        flights_.emplace_back(Flight{number, put, scheduler_.random().percent(25), {}});
    const int packet = network.flagged_packets ? protocol::kPacketBytes : put.bytes;
    for (int first = 0; first < put.bytes; first += packet) {
      flight.packets.push_back(
          {target_.network().rdma_buffers[target_.local_rank()] + put.to + first,
           network.rdma_buffers[source_.local_rank()] + put.from + first,
           std::min(packet, put.bytes - first)});
    }
    ready = true;
    asleep = false;
  }

  void act() override {
    advance();
    while (!scheduler_.step() && ready && !asleep && scheduler_.random().percent(50)) advance();
  }

  /// The number of the first command that is still awaited.
  [[nodiscard]] std::uint64_t oldest() const {
    const auto first = std::ranges::lower_bound(flights_, abandoned_, {}, &Flight::number);
    return first == flights_.end() ? UINT64_MAX : first->number;
  }
  void abandon_before(std::uint64_t number) { abandoned_ = number; }

  Actor* proxy = nullptr;  // It hears of every put that has landed.

 private:
  struct Flight {
    std::uint64_t number;
    protocol::Put put;
    bool may_stall;
    std::vector<Copy> packets;
  };

  /// How many of the first puts may be on their way.
  [[nodiscard]] std::size_t started() const {
    const auto fenced = [](const Flight& flight) { return flight.put.fenced; };
    return std::find_if(flights_.begin() + 1, flights_.end(), fenced) - flights_.begin();
  }

  /// Whether only its signal is left, which must wait for the bytes of an earlier put.
  [[nodiscard]] bool held(const Flight& flight) const {
    return source_.network().port.signal_order == protocol::SignalOrder::kAlways &&
           flight.packets.empty() && !flight.put.signal_op.empty() &&
           !std::all_of(flights_.data(), &flight,
                        [](const Flight& earlier) { return earlier.packets.empty(); });
  }

  void advance() {
    Random& random = scheduler_.random();
    const auto end = flights_.begin() + started();
    auto flight = flights_.begin() + random.bits() % started();
    while (held(*flight)) --flight;
    if (flight->may_stall && scheduler_.stalled_writes(*this) == Stop::Writes::kSome) {
      flight = std::find_if(flights_.begin(), end,
                            [&](const Flight& other) { return !other.may_stall && !held(other); });
      asleep = flight == end;
      if (asleep) return;
    }
    if (flight->packets.empty()) {
      apply_signal(flight->put.signal_op);
      flights_.erase(flight);
      ready = !flights_.empty();
      proxy->asleep = false;
      return;
    }
    const auto packet = flight->packets.begin() + random.bits() % flight->packets.size();
    packet->land_part(random, source_.flagged_packets());
    if (packet->bytes == 0) flight->packets.erase(packet);
    if (source_.flagged_packets()) scheduler_.note_change(nullptr);
  }

  void apply_signal(protocol::SignalOp signal_op) const {
    if (signal_op.empty()) return;
    protocol::Signal& signal = target_.network().signals[target_.local_rank()][signal_op.index()];
    signal.post(signal.read() + signal_op.amount());
  }

  Scheduler& scheduler_;
  const protocol::GroupContext& source_;
  const protocol::GroupContext& target_;
  std::vector<Flight> flights_;
  std::uint64_t abandoned_ = 0;
};

/// Takes one rank's commands, and reports how many have landed.
class Proxy final : public Actor {
 public:
  Proxy(Scheduler& scheduler, const std::vector<protocol::GroupContext>& contexts, int of_rank)
      : Actor(of_rank), scheduler_(scheduler), fifo_(contexts[of_rank].network().port.fifo()) {
    peer = rank;
    carries = ready = true;
    scheduler.add(*this);
    for (const protocol::GroupContext& target : contexts) {
      wires_.emplace_back(scheduler, contexts[rank], target).proxy = this;
      if (!target.same_node(rank)) scheduler.add(wires_.back());
    }
  }

  void act() override {
    polled = 0;
    const auto put = fifo_.peek(taken_);
    if (put) {
      wires_.at(put->peer).add(taken_, *put);
      fifo_.taken.post(++taken_);
    }
    for (Wire& wire : wires_) {
      if (fifo_.abandoned[wire.peer].read() != 0) wire.abandon_before(taken_);
    }
    const Wire& last = *std::ranges::min_element(wires_, {}, &Wire::oldest);
    fifo_.awaited.write(last.peer);
    fifo_.delivered.post(std::min(last.oldest(), taken_));
    asleep = !put;
    std::ignore = scheduler_.step();
  }

 private:
  Scheduler& scheduler_;
  protocol::ProxyFifo& fifo_;
  std::deque<Wire> wires_;  // By target.
  std::uint64_t taken_ = 0;
};

}  // namespace shuttle::test::schedule
