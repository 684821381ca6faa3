// Eager delivery. A write carries no signal: each of its packets is a *tile* that ends in a tag,
// and the receiver polls the tags. That is sound only where a packet's bytes land in order.
//
// Every list and slot of an area then starts on a tile, and skips the tags, whoever writes it. So
// in no shape does payload lie where a tag does, and a tag holds a whole epoch, which never
// repeats.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/base/vector_access.hpp"
#include "protocol/sync/wait.hpp"

namespace shuttle::protocol::low_latency {

inline constexpr int kPacketPayload = kPacketBytes - sizeof(PacketFlag);

/// Where the bytes of a list or a slot lie: one after another, or between tags.
struct PacketLayout {
  bool flagged = false;

  /// The offset of a byte. An access of up to 16 aligned bytes never spans a tag.
  [[nodiscard]] SHUTTLE_HD int operator()(int byte) const {
    constexpr int kFlagBytes = sizeof(PacketFlag);
    return kMaySpanNodes && flagged ? byte + byte / kPacketPayload * kFlagBytes : byte;
  }
  /// The room that `bytes` take, in whole tiles, or else in whole `grain`s.
  [[nodiscard]] SHUTTLE_HD int extent(int bytes, int grain) const {
    return kMaySpanNodes && flagged ? ceil_div(bytes, kPacketPayload) * kPacketBytes
                                    : round_up(bytes, grain);
  }
  /// Calls `use(first, count)` for each run of the bytes `first` to `last` that has no tag in it.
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

/// Tags the `extent` bytes from `start`, before they are sent.
template <ThreadSet C>
SHUTTLE_HD void write_flags(const C& threads, const Call& call, std::byte* start, int extent) {
  for (const int packet : strided(threads, extent / kPacketBytes)) {
    store_whole(&flag_of(start, packet), PacketFlag::of(call.epoch()));
  }
}

/// Waits for a tile that `source` has sent. False if the call has failed.
[[nodiscard]] SHUTTLE_HD bool await_packet(const Call& call, SpinWait& spin_wait, int source,
                                           std::byte* start, int packet) {
  while (!flag_of(start, packet).epoch.reached(call.epoch())) {
    if (!spin_wait.keep_waiting(call, source, Phase::kRows)) return false;
  }
  return true;
}

}  // namespace shuttle::protocol::low_latency
