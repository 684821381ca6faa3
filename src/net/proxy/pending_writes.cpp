#include "net/proxy/pending_writes.hpp"

#include <utility>

namespace shuttle::transport {
namespace {

using protocol::Put;
using protocol::SignalOp;

/// Flagged packets carry no signal. They join only after whole packets, so no packet's start moves.
bool join(Put& put, const Put& next, bool flagged_packets) {
  constexpr int kMaxBytes = 1 << 20;
  const int amount = put.signal_op.amount() + next.signal_op.amount();
  const bool continues = next.from == put.from + put.bytes && next.to == put.to + put.bytes;
  const bool whole =
      !flagged_packets || !put.signal_op.empty() || put.bytes % protocol::kPacketBytes == 0;
  if (!continues || !whole || put.fenced || next.fenced ||
      next.signal_op.index() != put.signal_op.index() || amount >= SignalOp::kAmounts ||
      put.bytes + next.bytes > kMaxBytes) {
    return false;
  }
  put.bytes += next.bytes;
  put.signal_op = SignalOp::of(put.signal_op.index(), amount);
  return true;
}

}  // namespace

void PendingWrites::add(const Put& put, std::uint64_t commands_before) {
  PeerQueue& queue = queues_.at(put.peer);
  if (queue.dropped) return;
  if (queue.waiting.empty()) {
    busy_.push_back(put.peer);
  } else if (join(queue.waiting.back().put, put, flagged_packets_)) {
    return;
  }
  queue.waiting.push_back({put, first_number_ + outstanding_.size()});
  outstanding_.push_back({put.peer, false, commands_before});
}

bool PendingWrites::start(Carrier& carrier) {
  bool started = false;
  std::erase_if(busy_, [&](int peer) {
    started |= start_queue(peer, carrier);
    return queues_[peer].waiting.empty();
  });
  return started;
}

bool PendingWrites::start_queue(int peer, Carrier& carrier) {
  PeerQueue& queue = queues_[peer];
  auto& waiting = queue.waiting;
  const auto first = waiting.begin() + queue.next;
  auto next = first;
  for (; next != waiting.end(); ++next, ++queue.started) {
    const bool more = next + 1 != waiting.end() && !next[1].put.fenced;
    if (next->put.fenced && queue.started > 0) break;
    if (!carrier.start(next->put, next->number * kMaxRanks + peer, more)) break;
  }
  const bool any = next != first;
  queue.next = next - waiting.begin();
  if (2 * queue.next >= std::ssize(waiting)) {  // So no more are moved than have started.
    waiting.erase(waiting.begin(), next);
    queue.next = 0;
  }
  return any;
}

void PendingWrites::land(std::uint64_t id) {
  --queues_[id % kMaxRanks].started;
  const std::uint64_t number = id / kMaxRanks;
  if (number < first_number_) return;  // It was abandoned or dropped.
  outstanding_[number - first_number_].over = true;
  forget_finished();
}

void PendingWrites::abandon(int peer) {
  for (Outstanding& one : outstanding_) one.over |= one.peer == peer;
  forget_finished();
}

bool PendingWrites::drop(int peer) {
  if (std::exchange(queues_.at(peer).dropped, true)) return false;
  queues_[peer].waiting.clear();  // For good, so `next` no longer matters.
  std::erase(busy_, peer);
  abandon(peer);
  return true;
}

std::optional<PendingWrites::Oldest> PendingWrites::oldest() const {
  if (outstanding_.empty()) return std::nullopt;
  return Oldest{outstanding_.front().peer, outstanding_.front().commands_before};
}

void PendingWrites::forget_finished() {
  for (; !outstanding_.empty() && outstanding_.front().over; ++first_number_)
    outstanding_.pop_front();
}

}  // namespace shuttle::transport
