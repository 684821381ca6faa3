// What a proxy drives. One thread at a time calls it, and none of its calls waits.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "protocol/state/net_command.hpp"

namespace shuttle::transport {

class Carrier {
 public:
  struct Loss {
    int peer;
    std::string reason;
  };
  struct Events {
    std::vector<std::uint64_t> delivered;        // Ids of puts that are in their targets' memory.
    std::vector<protocol::SignalOp> signal_ops;  // Of peers' puts that have landed here.
    std::vector<Loss> losses;                    // Peers that a put failed to reach.
  };

  virtual ~Carrier() = default;

  /// Whether its proxies must tell each other when they close. It must then report their signals.
  [[nodiscard]] virtual bool needs_disconnects() const { return false; }
  /// False if it cannot take the put yet, which may hold for one peer only, and for ever. `more`
  /// says that another `start` follows at once.
  virtual bool start(const protocol::Put& put, std::uint64_t id, bool more) = 0;
  /// Moves puts along, in both directions, and appends what has happened.
  virtual void progress(Events& events) = 0;
  /// Whether its library promises that a put's signal is reported only once the puts that were
  /// started before it, to the same peer, have landed too. If one of them fails, it never is.
  [[nodiscard]] virtual bool orders_signals() const { return false; }
};

}  // namespace shuttle::transport
