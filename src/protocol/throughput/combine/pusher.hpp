// The role that fills the rings with the rows that their relays cannot read in place, and with the
// sum of a token's several expert-major rows. Rows that have factors are weighed on the way.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/combine/collector.hpp"

namespace shuttle::protocol::throughput {

/// The ways to fill a slot.
template <Warp W, Mover M, Variant V, typename Scratch>
class SlotWriter : protected Role<W, M, V, CombineArgs, Scratch> {
  using Base = Role<W, M, V, CombineArgs, Scratch>;

 protected:
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_to, Base::scratch_,
      Base::warp_;

  SHUTTLE_HD explicit SlotWriter(const Base& role) : Base(role) {}

  /// Whether that local rank can read this rank's rows in place.
  [[nodiscard]] SHUTTLE_HD bool reachable_from(int relay) const {
    return !args_.rank_weighs &&
           (relay == context_.local_rank() || args_.header.x_offset != kNotInHeap);
  }

  [[nodiscard]] SHUTTLE_HD Ring<V> ring_of(int source) const {
    return ring_to(context_.node_of(source), context_.local_rank_of(source));
  }

  [[nodiscard]] SHUTTLE_HD const std::byte* row(int number, int piece) const {
    return args_.x + args_.split.offset(number, piece);
  }

  /// Sums a token's rows into the slot, unless it has one that can be read in place.
  SHUTTLE_HD void fold(int token, int piece, bool reachable, std::byte* slot) {
    const TokenRows& table = args_.token_rows;
    const bool expert_major = args_.routes.expert_major;
    const int rows = compact(
        warp_, expert_major ? table.topk : 1,
        [&](int k) { return !expert_major || table.introduces(token, k, args_.header.rows_held); },
        [&](int index, int k) {
          const int number = expert_major ? table.of(token)[k] : token;
          scratch_.rows[index] = number;
          if (args_.rank_weighs) scratch_.factors[index] = args_.factors[number];
        });
    const bool in_place = reachable && rows == 1;
    if (is_leader(warp_)) args_.meta(slot).row = in_place ? scratch_.rows[0] : SlotMeta::kInSlot;
    if (in_place) return;
    const int bytes = args_.split.bytes(piece);
    const auto row_at = [&](int i) { return row(scratch_.rows[i], piece); };
    if (!args_.rank_weighs) {
      mover_.sum(args_.type, rows, bytes, row_at, slot);
    } else {
      mover_.weighted_sum(
          args_.type, rows, bytes, row_at, [&](int i) { return scratch_.factors[i]; }, slot);
    }
  }

  template <typename SlotAt>
  SHUTTLE_HD void push_weights(int first_token, int count, SlotAt slot) {
    const int topk = args_.topk;
    pipeline(
        warp_, count * topk,
        [&](int i) {
          const std::int64_t entry = static_cast<std::int64_t>(first_token) * topk + i;
          if (!args_.routes.expert_major) return args_.weights[entry];
          const int number = args_.token_rows.rows[entry];
          return number >= 0 && number < args_.header.rows_held ? args_.weights[number] : 0.0F;
        },
        [&](int i, float weight) { args_.meta(slot(i / topk)).weights[i % topk] = weight; });
  }
};

template <Warp W, Mover M, Variant V>
class Pusher : SlotWriter<W, M, V, CombineScratch<V>> {
  using Base = SlotWriter<W, M, V, CombineScratch<V>>;
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_of, Base::scratch_,
      Base::warp_;

 public:
  SHUTTLE_HD Pusher(const CombineRole<W, M, V>& role, const Rings& rings, int start)
      : Base(role), scheduler_(warp_, rings, args_.batch, start, scratch_.claims.in_rings.data()) {}

  SHUTTLE_HD Step step() {
    const Batch batch =
        scheduler_.next([&](int source, int index) { return ring_of(source).writable(index); });
    if (batch.count == 0) return Step::finished();
    const Ring<V> ring = ring_of(batch.ring);
    const int relay = context_.local_rank_of(batch.ring);
    const auto writable = [&](int i) { return ring.writable(batch.first + i); };
    if (first_unready(warp_, batch.count, writable) >= 0)
      return Step::needs_credit_from(context_.local_peer(relay));
    mover_.acquire();

    // A batch is whole rows, or one piece of a row.
    const int token = peers_.here[batch.ring].first + batch.first / args_.split.pieces;
    const int piece = batch.first % args_.split.pieces;
    const bool reachable = this->reachable_from(relay);
    const auto slot = [&](int i) { return ring.slot(batch.first + i); };
    if (args_.routes.expert_major || args_.rank_weighs) {
      for (int i = 0; i < batch.count; ++i) this->fold(token + i, piece, reachable, slot(i));
    } else if (!reachable) {
      mover_.copy(
          batch.count, args_.split.bytes(piece), [&](int i) { return this->row(token + i, piece); },
          slot);
    }
    if (piece == 0) this->push_weights(token, batch.count, slot);

    mover_.flush();  // The signals say that the slots are complete.
    for (const int i : strided(warp_, batch.count)) ring.publish(batch.first + i);
    scheduler_.drop();
    return Step::moved();
  }

 private:
  RingScheduler<W> scheduler_;
};

}  // namespace shuttle::protocol::throughput
