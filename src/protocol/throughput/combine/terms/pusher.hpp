// The role that fills the rings with this rank's terms.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/combine/pusher.hpp"
#include "protocol/throughput/combine/terms/collector.hpp"

namespace shuttle::protocol::throughput {

template <Warp W, Mover M, Variant V>
class TermPusher : SlotWriter<W, M, V, TermScratch<V>> {
  using Base = SlotWriter<W, M, V, TermScratch<V>>;
  using Base::args_, Base::context_, Base::listed, Base::mover_, Base::peers_, Base::ring_of,
      Base::scratch_, Base::warp_;

 public:
  SHUTTLE_HD TermPusher(const TermRole<W, M, V>& role, const Rings& rings, int batch, int start)
      : Base(role),
        scheduler_(warp_, rings, batch, start, scratch_.claims.in_rings.data()),
        first_ring_(rings.first) {
    for (const int i : strided(warp_, rings.count)) scratch_.ends[i] = 0;
    warp_.sync();
  }

  /// It claims the pieces of tokens, as the `Pusher` does, and then finds their terms' slots.
  SHUTTLE_HD Step step() {
    const Batch batch = scheduler_.next(
        [&](int source, int /*index*/) { return ring_of(source).writable(end(source) - 1); });
    if (batch.count == 0) return Step::finished();
    const int token = peers_.here[batch.ring].first + batch.first / args_.split.pieces;
    const int piece = batch.first % args_.split.pieces;
    const int count = this->list_rows(token, batch.count, args_.terms.by_expert,
                                      [&](int one, int k) { return gives_term(one, k); });
    if (end(batch.ring) == 0) set_end(batch.ring, first_slot(batch, count) + count);
    const int first = end(batch.ring) - count;

    const Ring<V> ring = ring_of(batch.ring);
    if (!this->acquire_slots(ring, first, count)) return this->needs_credit_for(batch.ring);

    const auto slot = [&](int i) { return ring.slot(first + i); };
    const bool reachable = this->reachable_for(batch.ring);
    if (args_.rank_weighs || (args_.routes.expert_major && !args_.terms.by_expert)) {
      if (!this->fold(token, count, piece, reachable, slot)) return Step::rejects(context_.rank);
      for (const int i : strided(warp_, count)) args_.factor(slot(i)) = 1;
    } else {
      push_rows(count, piece, reachable, slot);
    }
    if (piece == 0 && args_.terms.by_expert) push_row_weights(token, count, slot);
    if (piece == 0 && !args_.terms.by_expert) this->push_weights(token, count, slot);

    this->publish_slots(ring, first, count);
    set_end(batch.ring, 0);
    scheduler_.drop();
    return Step::moved();
  }

 private:
  [[nodiscard]] SHUTTLE_HD int end(int source) const { return scratch_.ends[source - first_ring_]; }
  SHUTTLE_HD void set_end(int source, int index) {
    warp_.sync();
    if (is_leader(warp_)) scratch_.ends[source - first_ring_] = index;
    warp_.sync();
  }

  [[nodiscard]] SHUTTLE_HD bool gives_term(int token, int k) const {
    const TokenRows& table = args_.token_rows;
    const std::int32_t* rows = table.of(token);
    const int row = unflipped(rows[k]);
    return row >= 0 && row < args_.header.rows_held &&
           none_after(rows, k, table.topk, flipped(row));
  }

  /// The index in its ring of the first of a batch's `count` terms. The warps leave each other the
  /// number of terms before some token, and count only from there. Any such pair is true, however
  /// old, so nobody waits for one and it needs no order.
  SHUTTLE_HD int first_slot(const Batch& batch, int count) {
    if (!args_.terms.by_expert) return batch.first;
    Counter<std::uint64_t>& shared = context_.state().terms_before[batch.ring];
    const std::uint64_t pair = is_leader(warp_) ? shared.read() : 0;
    const int known = warp_.broadcast(static_cast<int>(pair >> 32U));
    const int position = batch.first / args_.split.pieces;
    const int between = count_terms(peers_.here[batch.ring].first + min(known, position),
                                    max(known, position) - min(known, position));
    const int before =
        warp_.broadcast(static_cast<int>(pair)) + (known <= position ? between : -between);
    if (is_leader(warp_)) {
      shared.write(static_cast<std::uint64_t>(position + batch.count) << 32U |
                   static_cast<std::uint32_t>(before + count));
    }
    return before * args_.split.pieces + batch.first % args_.split.pieces * count;
  }

  [[nodiscard]] SHUTTLE_HD int count_terms(int first_token, int tokens) const {
    const FastDivisor topk = args_.token_rows.topk;
    const int entries = tokens * topk;
    int terms = 0;
    for (int first = 0; first < entries; first += warp_.size()) {
      const int entry = first + warp_.thread_rank();
      terms += popcount(
          warp_.ballot(entry < entries && gives_term(first_token + entry / topk, entry % topk)));
    }
    return terms;
  }

  template <typename SlotAt>
  SHUTTLE_HD void push_rows(int count, int piece, bool reachable, SlotAt slot) {
    for (const int i : strided(warp_, count)) {
      args_.meta(slot(i)).row = reachable ? listed().rows[i] : SlotMeta::kInSlot;
      args_.factor(slot(i)) = listed().factors[i];
    }
    if (reachable) return;
    mover_.copy(
        count, args_.split.bytes(piece), [&](int i) { return this->listed_piece(i, piece); }, slot);
  }

  /// A row's weight goes to the top-k slots that name the row, and 0 to the others.
  template <typename SlotAt>
  SHUTTLE_HD void push_row_weights(int first_token, int count, SlotAt slot) {
    const int topk = args_.topk;
    for (const int job : strided(warp_, count * topk)) {
      const int number = listed().rows[job / topk];
      const bool named =
          unflipped(args_.token_rows.of(first_token + listed().tokens[job / topk])[job % topk]) ==
          number;
      args_.meta(slot(job / topk)).weights[job % topk] = named ? args_.weights[number] : 0.0F;
    }
  }

  RingScheduler<W> scheduler_;
  int first_ring_;
};

}  // namespace shuttle::protocol::throughput
