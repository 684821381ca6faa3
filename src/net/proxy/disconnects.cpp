#include "net/proxy/disconnects.hpp"

#include <iterator>

namespace shuttle::transport {
namespace {

/// The ids of other writes count up from 0.
constexpr std::uint64_t kFirstDisconnectId = std::uint64_t{1} << 63U;

}  // namespace

void Disconnects::begin(int peer, std::chrono::nanoseconds limit) { open_[peer].limit = limit; }

void Disconnects::receive(int peer) {
  if (const auto found = open_.find(peer); found != open_.end()) found->second.received = true;
}

bool Disconnects::land(std::uint64_t id) {
  if (id < kFirstDisconnectId) return false;
  const auto found = open_.find(static_cast<int>(id - kFirstDisconnectId));
  if (found != open_.end()) found->second.landed = true;
  return true;
}

bool Disconnects::advance(Carrier& carrier) {
  bool any = false;
  for (auto next = open_.begin(); next != open_.end();) {
    auto& [peer, exchange] = *next;
    if (!exchange.started) {
      exchange.started =
          carrier.start({peer, 0, 0, 0, signal_op_}, kFirstDisconnectId + peer, /*more=*/false);
      any |= exchange.started;
    }
    const bool over =
        (exchange.landed && exchange.received) || exchange.clock.elapsed() >= exchange.limit;
    next = over ? open_.erase(next) : std::next(next);
  }
  return any;
}

}  // namespace shuttle::transport
