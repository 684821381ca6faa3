// How two proxies end their connection. The one that closes sends a *disconnect* as its last write,
// and the other answers with its own. Each keeps reading until it has both delivered one and
// received one.
//
// So no completion of the peer's is unread when the connection goes. Up to libfabric 2.6, rxm would
// repost that completion's receive on the endpoint that it has just freed.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>

#include "common/running_clock.hpp"
#include "net/proxy/carrier.hpp"

namespace shuttle::transport {

class Disconnects {
 public:
  explicit Disconnects(protocol::SignalOp signal_op) : signal_op_(signal_op) {}

  /// Call it once for a peer, when no other write to it will start. The exchange is given up after
  /// `limit`, since the peer may be stopped or gone.
  void begin(int peer, std::chrono::nanoseconds limit);
  /// The peer's own has come.
  void receive(int peer);
  void give_up(int peer) { open_.erase(peer); }
  /// False if that is the id of some other write.
  bool land(std::uint64_t id);
  /// Starts what the carrier will take, and returns whether there was any.
  bool advance(Carrier& carrier);

  [[nodiscard]] bool finished() const { return open_.empty(); }

 private:
  struct Exchange {
    std::chrono::nanoseconds limit{};
    RunningClock clock{};
    bool started = false;
    bool landed = false;
    bool received = false;
  };

  protocol::SignalOp signal_op_;
  std::map<int, Exchange> open_;  // By peer.
};

}  // namespace shuttle::transport
