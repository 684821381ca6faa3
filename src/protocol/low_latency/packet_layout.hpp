// Flagged packets, which the options call eager delivery. As in NCCL's LL protocols, a put carries
// no signal: each of its packets ends in a flag, and the receiver polls the flags. That is sound
// only where a packet's bytes land in order.
//
// Every list and slot of a staging buffer then starts at a packet boundary and skips the flags,
// even if a local peer writes it. So no call, whatever its shape, leaves payload where another call
// polls a flag. And a flag holds a whole epoch, which never repeats, so an old flag is never taken
// for a new one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/base/vector_access.hpp"
#include "protocol/sync/wait.hpp"

namespace shuttle::protocol::low_latency {

inline constexpr int kPacketPayload = kPacketBytes - sizeof(PacketFlag);

/// Where the bytes of a list or a slot lie: contiguously, or between flags.
struct PacketLayout {
  bool flagged = false;

  /// The same, with a test that folds away on one node.
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD PacketLayout in() const {
    return {V::kMaySpanNodes && flagged};
  }

  /// The offset of a byte. An access of up to 16 aligned bytes never spans a flag.
  [[nodiscard]] SHUTTLE_HD int operator()(int byte) const {
    constexpr int kFlagBytes = sizeof(PacketFlag);
    return flagged ? byte + byte / kPacketPayload * kFlagBytes : byte;
  }
  /// The room that `bytes` take, in whole packets, or else in whole `grain`s.
  [[nodiscard]] SHUTTLE_HD int extent(int bytes, int grain) const {
    return flagged ? ceil_div(bytes, kPacketPayload) * kPacketBytes : round_up(bytes, grain);
  }
  /// Calls `use(first, count)` for each run of the bytes `first` to `last` that has no flag in it.
  template <typename Use>
  void for_runs(int first, int last, Use use) const {
    while (first < last) {
      const int end = flagged ? min(last, round_up(first + 1, kPacketPayload)) : last;
      use(first, end - first);
      first = end;
    }
  }
};

SHUTTLE_HD PacketFlag& flag_of(std::byte* start, int packet) {
  return *reinterpret_cast<PacketFlag*>(start + std::int64_t{packet} * kPacketBytes +
                                        kPacketPayload);
}

/// Writes the flags of the `extent` bytes from `start`, before they are sent.
template <ThreadSet C, Variant V>
SHUTTLE_HD void write_flags(const C& threads, const Call<V>& call, std::byte* start, int extent) {
  for (const int packet : strided(threads, extent / kPacketBytes)) {
    store_whole(&flag_of(start, packet), PacketFlag::of(call.epoch()));
  }
}

/// Waits for a packet that `source` has sent. False if the call has failed.
template <Variant V>
[[nodiscard]] SHUTTLE_HD bool await_packet(const Call<V>& call, SpinWait& spin_wait, int source,
                                           std::byte* start, int packet) {
  while (!flag_of(start, packet).epoch.reached(call.epoch())) {
    if (!spin_wait.keep_waiting(call, source, Phase::kRows)) return false;
  }
  return true;
}

}  // namespace shuttle::protocol::low_latency
