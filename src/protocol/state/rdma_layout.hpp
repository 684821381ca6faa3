// Where everything lies in a rank's dock, and which bell stands for what. All ranks have the same
// layout, so a writer knows its offsets on any peer.
//
// All but low-latency rows on a mesh travels along a rail. It lands once in each node, and the
// neighbours of the rank that it landed on read it there.
#pragma once

#include <bit>
#include <cstdint>

#include "protocol/base/limits.hpp"
#include "protocol/base/topology.hpp"
#include "protocol/state/messages.hpp"
#include "protocol/state/net_command.hpp"

namespace shuttle::protocol {

inline constexpr int kMostChunkBytes = 256 << 10;

enum class Side : std::uint8_t { kOut, kIn };

class DockLayout {
 public:
  DockLayout() = default;
  /// The links' rings share `ring_bytes` in each direction. `area_bytes` is 0 without staging.
  DockLayout(const Geometry& geometry, std::int64_t ring_bytes, std::int64_t area_bytes)
      : nodes_(geometry.nodes()),
        ranks_(geometry.ranks),
        letter_bytes_(round_up(Letter::bytes(ranks_ + nodes_ + kMaxExperts), 128)),
        area_bytes_(round_up<std::int64_t>(area_bytes, kPacketBytes)),
        // An area grows with the ranks. What a rank sends does not: a row for each slot of its
        // tokens, if the load is even, and its lists.
        outbox_bytes_(lesser(
            area_bytes_,
            round_up<std::int64_t>(area_bytes_ / ranks_ * kMaxTopK + kAmpleLists, kPacketBytes))) {
    constexpr int kLeastChunks = 4;
    const int links = nodes_ - 1;
    const std::int64_t ring = ring_bytes / links;
    chunk_bytes_ = static_cast<int>(std::bit_floor<std::uint64_t>(greater<std::int64_t>(
        lesser<std::int64_t>(ring / kLeastChunks, kMostChunkBytes), kLeastChunkBytes)));
    const auto chunks = lesser<std::int64_t>(ring / chunk_bytes_, kMaxChunks / links);
    chunk_bits_ = std::bit_width<std::uint64_t>(greater<std::int64_t>(chunks, kLeastChunks)) - 1;
    all_chunks_ = links << chunk_bits_;

    const auto take = [&](std::int64_t count, std::int64_t each) {
      const std::int64_t start = bytes_;
      bytes_ += round_up<std::int64_t>(count * each, kPacketBytes);
      return start;
    };
    rings_ = take(2, std::int64_t{all_chunks_} * chunk_bytes_);
    orders_ = take(2, std::int64_t{all_chunks_} * kOrderBytes);
    letters_ = take(2, std::int64_t{nodes_} * letter_bytes_);
    alarms_ = take(nodes_, sizeof(Alarm));
    reasons_ = take(nodes_, sizeof(SharedReason));
    rejoin_points_ = take(ranks_, sizeof(RejoinPoint));
    covers_ = take(std::int64_t{2} * kAreas * ranks_, sizeof(Cover));
    areas_ = take(kAreas, area_bytes_);
    outboxes_ = take(kAreas, outbox_bytes_);
  }

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  [[nodiscard]] int bells() const { return rejoin_bell(ranks_); }
  [[nodiscard]] SHUTTLE_HD int chunk_bytes() const { return chunk_bytes_; }
  /// Of one ring; a power of two.
  [[nodiscard]] SHUTTLE_HD int chunks() const { return 1 << chunk_bits_; }
  [[nodiscard]] SHUTTLE_HD int chunk_bits() const { return chunk_bits_; }
  [[nodiscard]] SHUTTLE_HD std::int64_t outbox_bytes() const { return outbox_bytes_; }

  // Offsets. A chunk is numbered through the rings of all links. What a rank sends to every node,
  // it writes at its own node's offset and copies to the same on its rail peers.
  [[nodiscard]] SHUTTLE_HD std::int64_t ring(Side side, int first_chunk) const {
    return rings_ + numbered(side, first_chunk) * chunk_bytes_;
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t order(Side side, int chunk) const {
    return orders_ + numbered(side, chunk) * kOrderBytes;
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t letter(std::uint64_t epoch, int node) const {
    return letters_ + std::int64_t{parity(epoch) * nodes_ + node} * letter_bytes_;
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t alarm(int node) const {
    return alarms_ + node * std::int64_t{sizeof(Alarm)};
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t reason(int node) const {
    return reasons_ + node * std::int64_t{sizeof(SharedReason)};
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t rejoin_point(int rank) const {
    return rejoin_points_ + rank * std::int64_t{sizeof(RejoinPoint)};
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t cover(Side side, std::uint64_t epoch, int berth) const {
    const int number = (static_cast<int>(side) * kAreas + turn(epoch)) * ranks_ + berth;
    return covers_ + number * std::int64_t{sizeof(Cover)};
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t area(std::uint64_t epoch) const {
    if (SHUTTLE_FAULT(rdma_staging_reused_too_soon)) epoch %= kAreas - 1;
    return areas_ + turn(epoch) * area_bytes_;
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t outbox(std::uint64_t epoch) const {
    return outboxes_ + turn(epoch) * outbox_bytes_;
  }

  // Bells.
  static constexpr int kAnyAlarmBell = 1;
  [[nodiscard]] SHUTTLE_HD static int alarm_bell(int node) { return kAnyAlarmBell + 1 + node; }
  [[nodiscard]] SHUTTLE_HD int refusal_bell(int rank) const { return alarm_bell(nodes_) + rank; }
  [[nodiscard]] SHUTTLE_HD int letter_bell(std::uint64_t epoch, int node) const {
    return refusal_bell(ranks_) + parity(epoch) * nodes_ + node;
  }
  /// Rung for a credit on the side that sends the chunk, and for the chunk on the other.
  [[nodiscard]] SHUTTLE_HD int chunk_bell(Side side, int chunk) const {
    return letter_bell(1, nodes_) + static_cast<int>(numbered(side, chunk));
  }
  [[nodiscard]] SHUTTLE_HD int sent_bell(std::uint64_t epoch, int source) const {
    return chunk_bell(Side::kIn, all_chunks_) + turn(epoch) * ranks_ + source;
  }
  /// With masks: the calls, of those that use the same area, which the source did not send here.
  [[nodiscard]] SHUTTLE_HD int skipped_bell(std::uint64_t epoch, int source) const {
    return sent_bell(epoch, source) + kAreas * ranks_;
  }
  [[nodiscard]] SHUTTLE_HD int greeting_bell(int source) const {
    return skipped_bell(0, kAreas * ranks_) + source;
  }
  [[nodiscard]] SHUTTLE_HD int rejoin_bell(int source) const {
    return greeting_bell(ranks_) + source;
  }

 private:
  static constexpr std::int64_t kAmpleLists = std::int64_t{32} << 20;

  SHUTTLE_HD static int parity(std::uint64_t epoch) { return static_cast<int>(epoch % 2); }
  SHUTTLE_HD static int turn(std::uint64_t epoch) { return static_cast<int>(epoch % kAreas); }
  [[nodiscard]] SHUTTLE_HD std::int64_t numbered(Side side, int chunk) const {
    return static_cast<int>(side) * all_chunks_ + chunk;
  }

  int nodes_ = 0;
  int ranks_ = 0;
  int letter_bytes_ = 0;
  int chunk_bytes_ = 0;
  int chunk_bits_ = 0;
  int all_chunks_ = 0;
  std::int64_t area_bytes_ = 0;
  std::int64_t outbox_bytes_ = 0;
  std::int64_t rings_ = 0;
  std::int64_t orders_ = 0;
  std::int64_t letters_ = 0;
  std::int64_t alarms_ = 0;
  std::int64_t reasons_ = 0;
  std::int64_t rejoin_points_ = 0;
  std::int64_t covers_ = 0;
  std::int64_t areas_ = 0;
  std::int64_t outboxes_ = 0;
  std::int64_t bytes_ = 0;
};

static_assert(4 + 3 * kMaxNodes + 2 * kMaxChunks + (2 * kAreas + 3) * kMaxRanks <= Chime::kBells);

}  // namespace shuttle::protocol
