#include "net/proxy/pending_writes.hpp"

#include <utility>

namespace shuttle::transport {
namespace {

using protocol::Chime;
using protocol::Write;

/// Eager writes are whole packets, so that joining them moves no packet's start.
bool join(Write& write, const Write& next) {
  constexpr int kMostBytes = 1 << 20;
  const int amount = write.chime.amount() + next.chime.amount();
  const bool continues = next.from == write.from + write.bytes && next.to == write.to + write.bytes;
  const bool whole = !write.chime.silent() || write.bytes % protocol::kPacketBytes == 0;
  if (!continues || !whole || write.fenced || next.fenced ||
      next.chime.bell() != write.chime.bell() || amount >= Chime::kAmounts ||
      write.bytes + next.bytes > kMostBytes) {
    return false;
  }
  write.bytes += next.bytes;
  write.chime = Chime::of(write.chime.bell(), amount);
  return true;
}

}  // namespace

void Backlog::add(const Write& write, std::uint64_t commands_before) {
  Line& line = lines_.at(write.peer);
  if (line.abandoned) return;
  if (line.waiting.empty()) {
    busy_.push_back(write.peer);
  } else if (join(line.waiting.back().write, write)) {
    return;
  }
  line.waiting.push_back({write, first_number_ + flights_.size()});
  flights_.push_back({write.peer, false, commands_before});
}

bool Backlog::start(Carrier& carrier) {
  bool started = false;
  std::erase_if(busy_, [&](int peer) {
    started |= start_line(peer, carrier);
    return lines_[peer].waiting.empty();
  });
  return started;
}

bool Backlog::start_line(int peer, Carrier& carrier) {
  Line& line = lines_[peer];
  auto& waiting = line.waiting;
  const auto first = waiting.begin() + line.next;
  auto next = first;
  for (; next != waiting.end(); ++next, ++line.started) {
    const bool more = next + 1 != waiting.end() && !next[1].write.fenced;
    if (next->write.fenced && line.started > 0) break;
    if (!carrier.start(next->write, next->number * kMaxRanks + peer, more)) break;
  }
  const bool any = next != first;
  line.next = next - waiting.begin();
  if (2 * line.next >= std::ssize(waiting)) {  // So no more are moved than have started.
    waiting.erase(waiting.begin(), next);
    line.next = 0;
  }
  return any;
}

void Backlog::land(std::uint64_t id) {
  --lines_[id % kMaxRanks].started;
  const std::uint64_t number = id / kMaxRanks;
  if (number < first_number_) return;  // It was excused or given up.
  flights_[number - first_number_].over = true;
  forget_finished();
}

void Backlog::excuse(int peer) {
  for (Flight& one : flights_) one.over |= one.peer == peer;
  forget_finished();
}

bool Backlog::abandon(int peer) {
  if (std::exchange(lines_.at(peer).abandoned, true)) return false;
  lines_[peer].waiting.clear();  // For good, so `next` no longer matters.
  std::erase(busy_, peer);
  excuse(peer);
  return true;
}

std::optional<Backlog::Oldest> Backlog::oldest() const {
  if (flights_.empty()) return std::nullopt;
  return Oldest{flights_.front().peer, flights_.front().commands_before};
}

void Backlog::forget_finished() {
  for (; !flights_.empty() && flights_.front().over; ++first_number_) flights_.pop_front();
}

}  // namespace shuttle::transport
