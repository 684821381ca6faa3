// How far the NIC has got with one of IBGDA's queue pairs. NVSHMEM waits for that with no deadline,
// so the kernels look for themselves. They only read: the queues stay NVSHMEM's.
#pragma once

#include <cstdint>

#include "protocol/base/atomics.hpp"
#include "protocol/state/net_command.hpp"

namespace shuttle::transport::nvshmem {

struct QueuePair {
  /// Its completion queue is one mlx5 entry, which each completion overwrites. The entry's last
  /// word ends in the request's number (16 bits, big-endian), a checksum, and the opcode (4 bits).
  static constexpr int kCompletionOffset = 56;

  /// Half of the queue is left to the threads that have seen room and have yet to take it. Two
  /// loads that pass each other can only make the queue seem fuller.
  [[nodiscard]] SHUTTLE_HD bool has_room() const {
    return behind(completion->read(), reserved->read()) <= depth / 2;
  }

  /// Whether the first `count` requests have succeeded. `count` was read from `submitted`, whose
  /// acquire keeps the completion from being older than it.
  [[nodiscard]] SHUTTLE_HD bool has_landed(std::uint64_t count) const {
    constexpr unsigned kRequestError = 13;
    const std::uint64_t last = completion->read();
    // After an error the NIC completes all other requests too, with that opcode.
    if (last >> 60U == kRequestError) return false;
    const unsigned missing = behind(last, count);
    // The number wraps. But a request's place in the queue is reused only once it is complete.
    return missing == 0 || missing > depth || submitted->read() - count >= depth;
  }

  protocol::RelaxedWord* completion;
  protocol::RelaxedWord* reserved;  // How many requests have been given a place.
  protocol::Signal* submitted;      // How many of those have been written.
  unsigned depth;                   // At most 32768.

 private:
  /// The entry starts as all ones, which reads as no request completed.
  SHUTTLE_HD static unsigned behind(std::uint64_t completion, std::uint64_t count) {
    const std::uint64_t number = (completion >> 24U & 0xff00U) | (completion >> 40U & 0xffU);
    return static_cast<std::uint16_t>(count - number - 1);
  }
};

/// Those to every other PE, in order of the PEs. Empty where the kernels leave waiting to NVSHMEM.
struct QueuePairs {
  [[nodiscard]] SHUTTLE_HD bool has_room(int pe) const {
    const int first = (pe > own_pe ? pe - 1 : pe) * per_pe;
    bool room = true;
    for (int i = first; i < first + per_pe; ++i) room = table[i].has_room() && room;
    return room;
  }

  /// Passes the queues whose puts have landed, and stops at the first that is still at work. It
  /// names that queue's PE as the peer.
  [[nodiscard]] SHUTTLE_HD protocol::FlushProgress advance(protocol::FlushProgress at) const {
    for (; at.queue < count; ++at.queue, at.requests = 0) {
      const QueuePair& queue = table[at.queue];
      if (at.requests == 0) at.requests = queue.submitted->read();
      if (at.requests == 0 || queue.has_landed(at.requests)) continue;
      const int other = at.queue / per_pe;
      return {other < own_pe ? other : other + 1, at.queue, at.requests};
    }
    return {};
  }

  const QueuePair* table = nullptr;
  int count = 0;
  std::int16_t per_pe = 0;
  std::int16_t own_pe = 0;
};

}  // namespace shuttle::transport::nvshmem
