// The role that empties this rank's rings into an output which its local peers cannot reach.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/dispatch/scatterer.hpp"

namespace shuttle::protocol::throughput {

template <Warp W, Mover M, Variant V>
class Receiver : DispatchRole<W, M, V> {
  using Base = DispatchRole<W, M, V>;
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_from, Base::scratch_,
      Base::warp_;

 public:
  SHUTTLE_HD Receiver(const DispatchRole<W, M, V>& role, const Rings& rings, int start)
      : Base(role), scheduler_(warp_, rings, args_.batch, start, scratch_.claims.in_rings.data()) {}

  SHUTTLE_HD Step step() {
    const Batch batch =
        scheduler_.next([&](int source, int index) { return ring_of(source).readable(index); });
    if (batch.count == 0) return Step::finished();
    const Ring<V> ring = ring_of(batch.ring);
    const int relay = context_.local_rank_of(batch.ring);
    const auto readable = [&](int i) { return ring.readable(batch.first + i); };
    if (first_unready(warp_, batch.count, readable) >= 0)
      return Step::needs_rows_from(context_.local_peer(relay));
    mover_.acquire();

    // A batch is whole rows, or one piece of a row.
    const int token = peers_.here[batch.ring].first + batch.first / args_.split.pieces;
    const int piece = batch.first % args_.split.pieces;
    const auto slot = [&](int i) { return ring.slot(batch.first + i); };
    const auto record = [&](int i) { return slot(i) + args_.record_in_slot(); };
    if (relay != context_.local_rank()) {  // As its own relay, this rank wrote the rows in place.
      if (!find_rows(token, batch.count, record)) return Step::rejects(batch.ring);
      copy_rows(piece, batch.count, slot);
    }
    if (piece == 0 &&
        !warp_.all(unpack_records(warp_, context_, args_, token, batch.count, record) < 0)) {
      return Step::rejects(batch.ring);
    }

    // The credits say that the slots have been read.
    if (!SHUTTLE_FAULT(slot_freed_before_it_is_read)) mover_.flush();
    for (const int i : strided(warp_, batch.count)) {
      ring.release(batch.first + i, peers_.here[batch.ring].pieces);
    }
    scheduler_.drop();
    return Step::moved();
  }

 private:
  [[nodiscard]] SHUTTLE_HD Ring<V> ring_of(int source) const {
    return ring_from(context_.node_of(source), context_.local_rank_of(source));
  }

  /// Lists the tokens' rows in the output. False if one is out of range.
  template <typename RecordAt>
  [[nodiscard]] SHUTTLE_HD bool find_rows(int first_token, int count, RecordAt record) {
    bool valid = true;
    for (const int i : strided(warp_, count)) {
      int row = first_token + i;
      if (args_.routes.expert_major) {
        const auto* targets = reinterpret_cast<const std::int32_t*>(record(i));
        for (int slot = args_.record.topk - 1; slot >= 0; --slot) {
          if (targets[slot] >= 0) row = targets[slot];
        }
      }
      scratch_.rows[i] = row;
      valid &= row < args_.header.rows_held;
    }
    return warp_.all(valid);
  }

  template <typename SlotAt>
  SHUTTLE_HD void copy_rows(int piece, int count, SlotAt slot) {
    mover_.copy(count, args_.split.bytes(piece), slot,
                [&](int i) { return args_.x_out + args_.split.offset(scratch_.rows[i], piece); });
    const RowSplit& split = args_.scale_split;
    with_unit(widest_unit(split.row_bytes), [&]<typename U>(U /*unit*/) {
      const int units = split.bytes(piece) / U::kSize;
      pipeline(
          warp_, count * units,
          [&](int i) {
            return U::load(slot(i / units) + args_.scales_in_slot() + i % units * U::kSize);
          },
          [&](int i, const U& value) {
            value.store(args_.scales_out + split.offset(scratch_.rows[i / units], piece) +
                        i % units * U::kSize);
          });
    });
  }

  RingScheduler<W> scheduler_;
};

}  // namespace shuttle::protocol::throughput
