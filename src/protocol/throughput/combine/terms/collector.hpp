// A combine without partial sums. What would have been added on the way returns by itself, as a
// *term*, and the token's origin adds them all. A term is one expert's row, or one rank's.
//
// Each piece of a term has a slot of its own in the ring from its rank, in the order of tokens,
// pieces and top-k slots. Both ends count the terms that come before, so nobody sends an index.
// A ring has room for all of one piece's terms, and so the argument in `worker.hpp` still holds.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "protocol/throughput/combine/collector.hpp"

namespace shuttle::protocol::throughput {

struct Term {
  std::byte* slot;  // Holds its SlotMeta.
  const std::byte* x;
  float factor;
  std::int32_t index;  // In the ring from its rank.
  std::int16_t rank;
  std::int16_t sum_order;
};

/// One warp's lists.
template <Variant V>
struct TermScratch {
  std::array<Term, kMaxTopK> terms;
  WarpClaims<V> claims;
  // The pusher's.
  RowList listed;
  std::array<std::int32_t, kSchedulerRings<V>> ends;  // Of each held batch in its ring; else 0.
};

template <Warp W, Mover M, Variant V>
using TermRole = Role<W, M, V, CombineArgs, TermScratch<V>>;

/// Whether no top-k slot after slot `k` holds `repeat`. Slots that repeat an expert give one term,
/// which stands where the last of them does.
template <typename T>
SHUTTLE_HD bool none_after(const T* slots, int k, int topk, int repeat) {
  bool last = true;
  for (int later = k + 1; later < topk; ++later) last &= slots[later] != repeat;
  return last;
}

/// One slot's part of a gather list. A chunk has room for the most terms that its slots can have,
/// but those that they do have are packed at its start, so that no gaps cross the network.
class TermList {
 public:
  SHUTTLE_HD explicit TermList(std::int32_t* words) : words_(words) {}

  static constexpr int words(int terms) { return 2 + 2 * terms; }

  /// The terms of the chunk's earlier slots.
  [[nodiscard]] SHUTTLE_HD std::int32_t& first() const { return words_[0]; }
  [[nodiscard]] SHUTTLE_HD std::int32_t& count() const { return words_[1]; }
  [[nodiscard]] SHUTTLE_HD std::int32_t& local_rank(int i) const { return words_[2 + 2 * i]; }
  /// In the ring from that local rank to the relay.
  [[nodiscard]] SHUTTLE_HD std::int32_t& index(int i) const { return words_[3 + 2 * i]; }

 private:
  std::int32_t* words_;
};

/// Collects the listed terms that come from this node's ranks. Their source is in `node`.
template <Warp W, Mover M, Variant V>
class TermCollector : public TermRole<W, M, V> {
  using Base = TermRole<W, M, V>;

 protected:
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_from, Base::scratch_,
      Base::there, Base::traffic_, Base::warp_;

  SHUTTLE_HD explicit TermCollector(const Base& role) : Base(role) {}

  [[nodiscard]] SHUTTLE_HD Term& term(int i) const { return scratch_.terms[i]; }
  [[nodiscard]] SHUTTLE_HD bool is_local(int i) const { return context_.same_node(term(i).rank); }
  [[nodiscard]] SHUTTLE_HD Ring<V> ring(int node, int i) const {
    return ring_from(node, context_.local_rank_of(term(i).rank));
  }
  /// No index of the ring from a local rank reaches this.
  [[nodiscard]] SHUTTLE_HD int most_slots(int node, int local_rank) const {
    return there(node, local_rank).pieces * args_.terms.per_rank;
  }

  /// The memory of the `place`-th term in the chunk of slot `index`.
  template <Side kSide>
  [[nodiscard]] SHUTTLE_HD std::byte* in_chunk(const RdmaRing<kSide, V>& rdma_ring, int index,
                                               int place) const {
    return rdma_ring.slot(rdma_ring.first_slot(rdma_ring.chunk_of(index))) +
           std::ptrdiff_t{place} * args_.ring.slot_bytes;
  }

  /// What keeps the terms from being read, if anything. If nothing does, each has its `x` and its
  /// `factor`.
  [[nodiscard]] SHUTTLE_HD std::optional<Step> obstacle(int node, int count, int piece) {
    const int missing = first_unready(
        warp_, count, [&](int i) { return !is_local(i) || ring(node, i).readable(term(i).index); });
    if (missing >= 0) return Step::needs_rows_from(term(missing).rank);
    const int stray = first_unready(warp_, count, [&](int i) { return follow_meta(i, piece); });
    if (stray >= 0) return Step::rejects(term(stray).rank);
    mover_.acquire();
    return std::nullopt;
  }

  /// Returns the terms' credits, once they have been read.
  SHUTTLE_HD void release_terms(int node, int count, int piece) {
    if (!SHUTTLE_FAULT(term_freed_before_it_is_relayed)) mover_.flush();
    for (const int i : strided(warp_, count)) {
      if (!is_local(i)) continue;
      ring(node, i).release(term(i).index, most_slots(node, context_.local_rank_of(term(i).rank)));
      if (term(i).rank != context_.rank)
        traffic_ += args_.split.bytes(piece) + args_.term_meta_bytes();
    }
  }

 private:
  /// False if the SlotMeta names a row that its rank does not have. A relay's names none.
  SHUTTLE_HD bool follow_meta(int i, int piece) {
    Term& one = term(i);
    const int number = is_local(i) ? args_.meta(one.slot).row : SlotMeta::kInSlot;
    one.factor = args_.factor(one.slot);
    one.x = one.slot;
    if (number == SlotMeta::kInSlot) return true;
    one.x = peers_.piece_at(context_.local_rank_of(one.rank), args_.split, number, piece);
    return one.x != nullptr;
  }
};

}  // namespace shuttle::protocol::throughput
