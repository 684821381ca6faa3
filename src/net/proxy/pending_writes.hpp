// A proxy's writes, from when it takes them until they have landed. Each peer has its own queue, so
// that one which is slow to connect, or dead, holds up no other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "net/proxy/carrier.hpp"

namespace shuttle::transport {

class PendingWrites {
 public:
  struct Oldest {
    int peer;
    std::uint64_t commands_before;
  };

  explicit PendingWrites(int ranks, bool flagged_packets = false)
      : flagged_packets_(flagged_packets), queues_(ranks) {}

  /// Joins the write to the last one for its peer if it continues that. It comes after
  /// `commands_before` of the FIFO's commands.
  void add(const protocol::Put& put, std::uint64_t commands_before);
  /// Starts what the carrier will take, and returns whether there was any.
  bool start(Carrier& carrier);
  void land(std::uint64_t id);
  /// Still sends the peer's writes so far, but no longer counts them as outstanding.
  void abandon(int peer);
  /// Gives up the peer's writes, and all its later ones. False if that was done before.
  bool drop(int peer);

  /// The first write that is outstanding.
  [[nodiscard]] std::optional<Oldest> oldest() const;

 private:
  struct Outstanding {
    int peer;
    bool over;
    std::uint64_t commands_before;
  };
  struct Waiting {
    protocol::Put put;
    std::uint64_t number;  // Its index in `outstanding_`, plus `first_number_`.
  };
  struct PeerQueue {
    std::vector<Waiting> waiting;  // A deque would allocate for every twelfth write.
    std::ptrdiff_t next = 0;       // The first that has not started; the last never has.
    std::int64_t started = 0;      // And yet to land.
    bool dropped = false;
  };

  bool start_queue(int peer, Carrier& carrier);
  void forget_finished();

  bool flagged_packets_;
  std::deque<Outstanding> outstanding_;
  std::uint64_t first_number_ = 0;
  std::vector<PeerQueue> queues_;
  std::vector<int> busy_;  // The peers whose queues are not empty.
};

}  // namespace shuttle::transport
