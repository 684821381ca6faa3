// The RDMA rings between a rank and its rail peer in another node, one in each direction. A ring
// has a copy in both ranks' RDMA buffers. Warps fill the slots of the sender's copy, which crosses
// the network a *chunk* of slots at a time.
//
// A chunk is filled and sent only on its *credit*, which says that the chunk one lap before it has
// been read. That also frees the sender's copy, so nothing waits for a put to complete. Every chunk
// of a ring has its own two signals, since neither chunks nor credits arrive in order.
//
// In a dispatch the first lap needs no credits, since the peer's header said that its last call had
// ended. In a combine every credit carries a *gather list*, which names the rows that the chunk is
// to sum. A rank's handle therefore need not hold the routes of the tokens that it relays, whose
// number is not known when the handle is allocated.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/state/context.hpp"

namespace shuttle::protocol::throughput {

/// How a call divides the RDMA rings into slots. Every rank derives the same from the header.
struct RdmaRingShape {
  int slot_bytes;
  int chunk_slots;
  int list_words;  // Of each slot in a gather list; 0 if credits carry none.

  static RdmaRingShape fit(const GroupContext& context, int content_bytes, int list_words) {
    if (!context.spans_nodes()) return {};
    const int slot_bytes = round_up(content_bytes, 128);
    const int slots = context.network().layout.chunk_bytes() / slot_bytes;
    return {slot_bytes, list_words > 0 ? min(slots, kGatherListBytes / (4 * list_words)) : slots,
            list_words};
  }

  [[nodiscard]] SHUTTLE_HD int chunks_for(int pieces) const {
    return ceil_div(pieces, chunk_slots);
  }
  [[nodiscard]] SHUTTLE_HD int chunks_without_credit(const RdmaLayout& layout) const {
    return list_words > 0 ? 0 : layout.chunks();
  }
};

/// One call's use of one RDMA ring, seen from the `kSide` that this rank is on.
template <Side kSide, Variant V>
class RdmaRing {
 public:
  SHUTTLE_HD RdmaRing(const Context<V>& context, RdmaRingShape shape, int node, int pieces)
      : context_(context),
        layout_(context.network().layout),
        shape_(shape),
        node_(node),
        pieces_(pieces),
        first_chunk_(wrap((kSide == Side::kOut ? node - context.node() : context.node() - node) +
                              context.nodes() - 1,
                          context.nodes())
                     << layout_.chunk_bits()) {}

  [[nodiscard]] SHUTTLE_HD int chunk_of(int index) const { return index / shape_.chunk_slots; }
  [[nodiscard]] SHUTTLE_HD int first_slot(int chunk) const { return chunk * shape_.chunk_slots; }
  /// 0 past the last chunk.
  [[nodiscard]] SHUTTLE_HD int slots_in(int chunk) const {
    return max(min(shape_.chunk_slots, pieces_ - first_slot(chunk)), 0);
  }

  [[nodiscard]] SHUTTLE_HD std::byte* slot(int index) const {
    return rdma_buffer() + slot_offset(kSide, index);
  }
  /// The slot's part of its gather list. For each local rank, the word of a `GatherEntry`: the
  /// token's position among those that the local rank received from the same source.
  /// Without partial sums it is a `TermList`.
  [[nodiscard]] SHUTTLE_HD std::int32_t* gather_list(int index) const {
    const int chunk = chunk_of(index);
    auto* start =
        reinterpret_cast<std::int32_t*>(rdma_buffer() + layout_.gather_list(kFar, numbered(chunk)));
    return start + std::ptrdiff_t{index - first_slot(chunk)} * shape_.list_words;
  }

  /// Whether the slot has its credit, on the way out; whether it has landed, on the way in.
  [[nodiscard]] SHUTTLE_HD bool ready(int index) const {
    const int chunk = chunk_of(index);
    if (kSide == Side::kOut && chunk < shape_.chunks_without_credit(layout_)) return true;
    const std::uint64_t number = kSide == Side::kOut ? credit_number(chunk) : chunk_number(chunk);
    Signal& signal = context_.network().signals[context_.local_rank()][signal_for(kSide, number)];
    return signal.reached((number >> layout_.chunk_bits()) + 1);
  }

  /// Counts the slot as filled, or as read. True if it was the last of its chunk: the caller then
  /// sees all that the others did, and is the one to send the chunk, or to return its credit.
  [[nodiscard]] SHUTTLE_HD bool completes(int index) const {
    const int chunk = chunk_of(index);
    auto& done = context_.state().network.slots_done[kIndex][numbered(chunk)];
    const bool early = SHUTTLE_FAULT(chunk_credited_by_its_first_reader) && kSide == Side::kIn;
    const int arrived = done.arrive() + 1;
    if (arrived < slots_in(chunk)) return early && arrived == 1;
    done.write(0);  // The next lap cannot start before the caller's put.
    return !early || arrived == 1;
  }

  [[nodiscard]] SHUTTLE_HD Put chunk_put(int chunk) const
    requires(kSide == Side::kOut)
  {
    return {context_.rail_peer(node_), slots_in(chunk) * shape_.slot_bytes,
            slot_offset(Side::kOut, first_slot(chunk)), slot_offset(Side::kIn, first_slot(chunk)),
            SignalOp::of(signal_for(Side::kIn, chunk_number(chunk)))};
  }

  /// The chunk that reuses this slot's memory on the next lap.
  [[nodiscard]] SHUTTLE_HD int next_lap(int index) const {
    return chunk_of(index) + layout_.chunks();
  }
  [[nodiscard]] SHUTTLE_HD Put credit(int chunk) const
    requires(kSide == Side::kIn)
  {
    const int bytes = round_up(slots_in(chunk) * 4 * shape_.list_words, 16);
    return {context_.rail_peer(node_), bytes, layout_.gather_list(Side::kOut, numbered(chunk)),
            layout_.gather_list(Side::kIn, numbered(chunk)),
            SignalOp::of(signal_for(Side::kOut, credit_number(chunk)))};
  }

  /// Adds the call's chunks and credits to the totals so far, from which the signals count.
  SHUTTLE_HD void retire() const {
    const int chunks = shape_.chunks_for(pieces_);
    history().chunks[kIndex] += chunks;
    history().credits[kIndex] += max(chunks - shape_.chunks_without_credit(layout_), 0);
  }

 private:
  static constexpr int kIndex = static_cast<int>(kSide);
  static constexpr Side kFar = kSide == Side::kOut ? Side::kIn : Side::kOut;

  [[nodiscard]] SHUTTLE_HD std::byte* rdma_buffer() const {
    return context_.network().rdma_buffers[context_.local_rank()];
  }
  [[nodiscard]] SHUTTLE_HD RdmaRingState& history() const {
    return context_.state().network.rdma_rings[node_];
  }

  /// A chunk's index among those of all RDMA rings. The two ends agree, since a ring is numbered by
  /// the distance between its nodes.
  [[nodiscard]] SHUTTLE_HD int numbered(std::uint64_t chunk) const {
    return first_chunk_ + static_cast<int>(chunk & (layout_.chunks() - 1));
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t slot_offset(Side side, int index) const {
    const int in_ring = index % (shape_.chunk_slots << layout_.chunk_bits());
    return layout_.ring(side, first_chunk_) + std::int64_t{in_ring} * shape_.slot_bytes;
  }

  // A ring's signals are used round-robin through all calls, so each is raised exactly once a lap.
  [[nodiscard]] SHUTTLE_HD std::uint64_t chunk_number(int chunk) const {
    return history().chunks[kIndex] + chunk;
  }
  [[nodiscard]] SHUTTLE_HD std::uint64_t credit_number(int chunk) const {
    return history().credits[kIndex] + (chunk - shape_.chunks_without_credit(layout_));
  }
  [[nodiscard]] SHUTTLE_HD int signal_for(Side side, std::uint64_t number) const {
    return layout_.chunk_signal(side, numbered(number));
  }

  const Context<V>& context_;
  const RdmaLayout& layout_;
  RdmaRingShape shape_;
  int node_;
  int pieces_;
  int first_chunk_;
};

}  // namespace shuttle::protocol::throughput
