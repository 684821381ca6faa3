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

inline constexpr int kTilePayload = kPacketBytes - sizeof(Tag);

/// Where the bytes of a list or a slot lie: one after another, or between tags.
struct Tiling {
  bool tagged = false;

  /// The offset of a byte. An access of up to 16 aligned bytes never spans a tag.
  [[nodiscard]] SHUTTLE_HD int operator()(int byte) const {
    constexpr int kTagBytes = sizeof(Tag);
    return kMaySpanNodes && tagged ? byte + byte / kTilePayload * kTagBytes : byte;
  }
  /// The room that `bytes` take, in whole tiles, or else in whole `grain`s.
  [[nodiscard]] SHUTTLE_HD int extent(int bytes, int grain) const {
    return kMaySpanNodes && tagged ? ceil_div(bytes, kTilePayload) * kPacketBytes
                                   : round_up(bytes, grain);
  }
  /// Calls `use(first, count)` for each run of the bytes `first` to `last` that has no tag in it.
  template <typename Use>
  void for_runs(int first, int last, Use use) const {
    while (first < last) {
      const int end = tagged ? lesser(last, round_up(first + 1, kTilePayload)) : last;
      use(first, end - first);
      first = end;
    }
  }
};

SHUTTLE_HD Tag& tag_of(std::byte* start, int tile) {
  return *reinterpret_cast<Tag*>(start + std::int64_t{tile} * kPacketBytes + kTilePayload);
}

/// Tags the `extent` bytes from `start`, before they are sent.
template <Crew C>
SHUTTLE_HD void seal(const C& crew, const Call& call, std::byte* start, int extent) {
  for (const int tile : share(crew, extent / kPacketBytes)) {
    store_whole(&tag_of(start, tile), Tag::of(call.epoch()));
  }
}

/// Waits for a tile that `source` has sent. False if the call has failed.
[[nodiscard]] SHUTTLE_HD bool await_tile(const Call& call, Patience& patience, int source,
                                         std::byte* start, int tile) {
  while (!tag_of(start, tile).epoch.reached(call.epoch())) {
    if (!patience.keep_waiting(call, source, Phase::kRows)) return false;
  }
  return true;
}

}  // namespace shuttle::protocol::low_latency
