// The role that fills the rings with the rows that their relays cannot read in place, and with the
// sum of a token's several expert-major rows. Rows that have factors are weighed on the way.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/combine/collector.hpp"

namespace shuttle::protocol::throughput {

/// The ways to fill a ring's slots.
template <Warp W, Mover M, Variant V, typename Scratch>
class SlotWriter : protected RowReader<W, M, V, Scratch> {
  using Base = RowReader<W, M, V, Scratch>;

 protected:
  using Base::args_, Base::context_, Base::listed, Base::mover_, Base::peers_, Base::ring_to,
      Base::scratch_, Base::warp_;

  SHUTTLE_HD explicit SlotWriter(const Role<W, M, V, CombineArgs, Scratch>& role) : Base(role) {}

  /// Whether the relay of that source can read this rank's rows in place.
  [[nodiscard]] SHUTTLE_HD bool reachable_for(int source) const {
    return !args_.rank_weighs && (context_.local_rank_of(source) == context_.local_rank() ||
                                  args_.header.x_offset != kNotInHeap);
  }

  [[nodiscard]] SHUTTLE_HD Ring<V> ring_of(int source) const {
    return ring_to(context_.node_of(source), context_.local_rank_of(source));
  }
  [[nodiscard]] SHUTTLE_HD Step needs_credit_for(int source) const {
    return Step::needs_credit_from(context_.local_peer(context_.local_rank_of(source)));
  }

  /// Whether `count` slots from `first` on may be written now.
  [[nodiscard]] SHUTTLE_HD bool acquire_slots(const Ring<V>& ring, int first, int count) const {
    if (first_unready(warp_, count, [&](int i) { return ring.writable(first + i); }) >= 0)
      return false;
    mover_.acquire();
    return true;
  }
  SHUTTLE_HD void publish_slots(const Ring<V>& ring, int first, int count) const {
    mover_.flush();  // The signals say that the slots are complete.
    for (const int i : strided(warp_, count)) ring.publish(first + i);
  }

  /// Sums each token's rows into its slot, unless it has one that can be read in place. False if a
  /// token has none, which only a damaged handle can say.
  template <typename SlotAt>
  [[nodiscard]] SHUTTLE_HD bool fold(int first_token, int count, int piece, bool reachable,
                                     SlotAt slot) {
    const int rows = this->list_summed_rows(first_token, count);
    const auto token = [&](int i) { return i < 0 ? -1 : i < rows ? listed().tokens[i] : count; };
    const auto is_last = [&](int i) { return token(i + 1) != token(i); };
    const auto in_place = [&](int i) { return reachable && is_last(i) && is_last(i - 1); };
    if (find_first(warp_, rows + 1, [&](int i) { return token(i) - token(i - 1) > 1; }) >= 0)
      return false;

    RowList& list = listed();
    for (const int i : strided(warp_, rows)) {
      list.sums[i] = is_last(i) ? slot(token(i)) : nullptr;
      if (is_last(i)) args_.meta(list.sums[i]).row = in_place(i) ? list.rows[i] : SlotMeta::kInSlot;
    }
    int row = 0;
    Summand summand{};
    const int summands = compact(
        warp_, rows,
        [&](int i) {
          row = list.rows[i];
          summand = {nullptr, list.factors[i], list.sums[i]};
          return !in_place(i);
        },
        [&](int at, int /*i*/) {
          list.rows[at] = row;
          list.factors[at] = summand.factor;
          list.sums[at] = summand.to;
        });
    mover_.sum(
        args_.type, summands, args_.split.bytes(piece),
        [&](int i) -> Summand {
          return {this->listed_piece(i, piece), list.factors[i], list.sums[i]};
        },
        0);
    return true;
  }

  template <typename SlotAt>
  SHUTTLE_HD void push_weights(int first_token, int count, SlotAt slot) {
    const int topk = args_.topk;
    pipeline(
        warp_, count * topk,
        [&](int i) { return this->own_weight(std::int64_t{first_token} * topk + i); },
        [&](int i, float weight) { args_.meta(slot(i / topk)).weights[i % topk] = weight; });
  }
};

template <Warp W, Mover M, Variant V>
class Pusher : SlotWriter<W, M, V, CombineScratch<V>> {
  using Base = SlotWriter<W, M, V, CombineScratch<V>>;
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_of, Base::scratch_,
      Base::warp_;

 public:
  SHUTTLE_HD Pusher(const CombineRole<W, M, V>& role, const Rings& rings, int batch, int start)
      : Base(role), scheduler_(warp_, rings, batch, start, scratch_.claims.in_rings.data()) {}

  SHUTTLE_HD Step step() {
    const Batch batch =
        scheduler_.next([&](int source, int index) { return ring_of(source).writable(index); });
    if (batch.count == 0) return Step::finished();
    const Ring<V> ring = ring_of(batch.ring);
    if (!this->acquire_slots(ring, batch.first, batch.count))
      return this->needs_credit_for(batch.ring);

    // A batch is whole rows, or one piece of a row.
    const int token = peers_.here[batch.ring].first + batch.first / args_.split.pieces;
    const int piece = batch.first % args_.split.pieces;
    const bool reachable = this->reachable_for(batch.ring);
    const auto slot = [&](int i) { return ring.slot(batch.first + i); };
    if (args_.routes.expert_major || args_.rank_weighs) {
      if (!this->fold(token, batch.count, piece, reachable, slot))
        return Step::rejects(context_.rank);
    } else if (!reachable) {
      mover_.copy(
          batch.count, args_.split.bytes(piece),
          [&](int i) { return args_.x + args_.split.offset(token + i, piece); }, slot);
    }
    if (piece == 0) this->push_weights(token, batch.count, slot);

    this->publish_slots(ring, batch.first, batch.count);
    scheduler_.drop();
    return Step::moved();
  }

 private:
  RingScheduler<W> scheduler_;
};

}  // namespace shuttle::protocol::throughput
