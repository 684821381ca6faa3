// The layout of a rank's RDMA buffer, and the index of each of its signals. All ranks have the same
// layout, so a writer knows its offsets on any peer.
//
// Everything but a low-latency call on a full mesh travels along a rail. It lands once in each
// node, and the local peers of the rank that it landed on read it there.
#pragma once

#include <bit>
#include <cstdint>

#include "protocol/base/limits.hpp"
#include "protocol/base/topology.hpp"
#include "protocol/state/messages.hpp"
#include "protocol/state/net_command.hpp"

namespace shuttle::protocol {

inline constexpr int kMaxChunkBytes = 256 << 10;

enum class Side : std::uint8_t { kOut, kIn };

class RdmaLayout {
 public:
  RdmaLayout() = default;
  /// The RDMA rings share `ring_bytes` in each direction. `staging_buffer_bytes` is 0 without the
  /// low-latency mode.
  RdmaLayout(const RankTopology& topology, std::int64_t ring_bytes,
             std::int64_t staging_buffer_bytes)
      : nodes_(topology.nodes()),
        ranks_(topology.ranks),
        header_message_bytes_(round_up(HeaderMessage::bytes(ranks_ + nodes_ + kMaxExperts), 128)),
        staging_buffer_bytes_(round_up<std::int64_t>(staging_buffer_bytes, kPacketBytes)),
        // A staging buffer grows with the number of ranks. What one rank sends does not: a row for
        // each top-k slot of its tokens, if the load is even, and its lists.
        send_buffer_bytes_(
            min(staging_buffer_bytes_,
                round_up<std::int64_t>(staging_buffer_bytes_ / ranks_ * kMaxTopK + kListsAllowance,
                                       kPacketBytes))) {
    constexpr int kMinChunks = 4;
    const int rdma_rings = nodes_ - 1;
    const std::int64_t ring = ring_bytes / rdma_rings;
    chunk_bytes_ = static_cast<int>(std::bit_floor<std::uint64_t>(
        max<std::int64_t>(min<std::int64_t>(ring / kMinChunks, kMaxChunkBytes), kMinChunkBytes)));
    const auto chunks = min<std::int64_t>(ring / chunk_bytes_, kMaxChunks / rdma_rings);
    chunk_bits_ = std::bit_width<std::uint64_t>(max<std::int64_t>(chunks, kMinChunks)) - 1;
    all_chunks_ = rdma_rings << chunk_bits_;

    const auto take = [&](std::int64_t count, std::int64_t each) {
      const std::int64_t start = bytes_;
      bytes_ += round_up<std::int64_t>(count * each, kPacketBytes);
      return start;
    };
    rings_ = take(2, std::int64_t{all_chunks_} * chunk_bytes_);
    gather_lists_ = take(2, std::int64_t{all_chunks_} * kGatherListBytes);
    header_messages_ = take(2, std::int64_t{nodes_} * header_message_bytes_);
    abort_messages_ = take(nodes_, sizeof(AbortMessage));
    reasons_ = take(nodes_, sizeof(SharedReason));
    rejoin_points_ = take(ranks_, sizeof(RejoinPoint));
    net_headers_ = take(std::int64_t{2} * kStagingBuffers * ranks_, sizeof(NetHeader));
    staging_buffers_ = take(kStagingBuffers, staging_buffer_bytes_);
    send_buffers_ = take(kStagingBuffers, send_buffer_bytes_);
  }

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  [[nodiscard]] int signals() const { return rejoin_signal(ranks_); }
  [[nodiscard]] SHUTTLE_HD int chunk_bytes() const { return chunk_bytes_; }
  /// Of one ring; a power of two.
  [[nodiscard]] SHUTTLE_HD int chunks() const { return 1 << chunk_bits_; }
  [[nodiscard]] SHUTTLE_HD int chunk_bits() const { return chunk_bits_; }
  [[nodiscard]] SHUTTLE_HD std::int64_t send_buffer_bytes() const { return send_buffer_bytes_; }

  // Offsets. Chunks are numbered through all of a rank's RDMA rings. What a rank sends to every
  // node, it writes at its own node's offset, and puts to the same offset on its rail peers.
  [[nodiscard]] SHUTTLE_HD std::int64_t ring(Side side, int first_chunk) const {
    return rings_ + numbered(side, first_chunk) * chunk_bytes_;
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t gather_list(Side side, int chunk) const {
    return gather_lists_ + numbered(side, chunk) * kGatherListBytes;
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t header_message(std::uint64_t epoch, int node) const {
    return header_messages_ + std::int64_t{parity(epoch) * nodes_ + node} * header_message_bytes_;
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t abort_message(int node) const {
    return abort_messages_ + node * std::int64_t{sizeof(AbortMessage)};
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t reason(int node) const {
    return reasons_ + node * std::int64_t{sizeof(SharedReason)};
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t rejoin_point(int rank) const {
    return rejoin_points_ + rank * std::int64_t{sizeof(RejoinPoint)};
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t net_header(Side side, std::uint64_t epoch,
                                                   int pair_index) const {
    const int number =
        (static_cast<int>(side) * kStagingBuffers + buffer_index(epoch)) * ranks_ + pair_index;
    return net_headers_ + number * std::int64_t{sizeof(NetHeader)};
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t staging_buffer(std::uint64_t epoch) const {
    if (SHUTTLE_FAULT(rdma_staging_reused_too_soon)) epoch %= kStagingBuffers - 1;
    return staging_buffers_ + buffer_index(epoch) * staging_buffer_bytes_;
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t send_buffer(std::uint64_t epoch) const {
    return send_buffers_ + buffer_index(epoch) * send_buffer_bytes_;
  }

  // Indices of signals.
  static constexpr int kAnyAbortSignal = 1;
  [[nodiscard]] SHUTTLE_HD static int abort_signal(int node) { return kAnyAbortSignal + 1 + node; }
  [[nodiscard]] SHUTTLE_HD int refusal_signal(int rank) const {
    return abort_signal(nodes_) + rank;
  }
  [[nodiscard]] SHUTTLE_HD int header_signal(std::uint64_t epoch, int node) const {
    return refusal_signal(ranks_) + parity(epoch) * nodes_ + node;
  }
  /// On the side that sends the chunk this signals its credit; on the other side, its arrival.
  [[nodiscard]] SHUTTLE_HD int chunk_signal(Side side, int chunk) const {
    return header_signal(1, nodes_) + static_cast<int>(numbered(side, chunk));
  }
  [[nodiscard]] SHUTTLE_HD int sent_signal(std::uint64_t epoch, int source) const {
    return chunk_signal(Side::kIn, all_chunks_) + buffer_index(epoch) * ranks_ + source;
  }
  /// With masks: counts the calls that the source did not send to this rank, among those that use
  /// the same staging buffer as `epoch`.
  [[nodiscard]] SHUTTLE_HD int skipped_signal(std::uint64_t epoch, int source) const {
    return sent_signal(epoch, source) + kStagingBuffers * ranks_;
  }
  [[nodiscard]] SHUTTLE_HD int connect_signal(int source) const {
    return skipped_signal(0, kStagingBuffers * ranks_) + source;
  }
  [[nodiscard]] SHUTTLE_HD int rejoin_signal(int source) const {
    return connect_signal(ranks_) + source;
  }

 private:
  static constexpr std::int64_t kListsAllowance = std::int64_t{32} << 20;

  SHUTTLE_HD static int parity(std::uint64_t epoch) { return static_cast<int>(epoch % 2); }
  SHUTTLE_HD static int buffer_index(std::uint64_t epoch) {
    return static_cast<int>(epoch % kStagingBuffers);
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t numbered(Side side, int chunk) const {
    return static_cast<int>(side) * all_chunks_ + chunk;
  }

  int nodes_ = 0;
  int ranks_ = 0;
  int header_message_bytes_ = 0;
  int chunk_bytes_ = 0;
  int chunk_bits_ = 0;
  int all_chunks_ = 0;
  std::int64_t staging_buffer_bytes_ = 0;
  std::int64_t send_buffer_bytes_ = 0;
  std::int64_t rings_ = 0;
  std::int64_t gather_lists_ = 0;
  std::int64_t header_messages_ = 0;
  std::int64_t abort_messages_ = 0;
  std::int64_t reasons_ = 0;
  std::int64_t rejoin_points_ = 0;
  std::int64_t net_headers_ = 0;
  std::int64_t staging_buffers_ = 0;
  std::int64_t send_buffers_ = 0;
  std::int64_t bytes_ = 0;
};

static_assert(4 + 3 * kMaxNodes + 2 * kMaxChunks + (2 * kStagingBuffers + 3) * kMaxRanks <=
              SignalOp::kSignals);

}  // namespace shuttle::protocol
