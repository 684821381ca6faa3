// The role that pulls this rank's tokens from its peers' send rings, unless it receives them in
// place. It reads each once, and writes it to all of its rows, in whatever memory they lie.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/dispatch/row_writer.hpp"
#include "protocol/throughput/dispatch/send_ring.hpp"

namespace shuttle::protocol::throughput {

template <Warp W, Mover M, Variant V>
class Receiver : public RowWriter<W, M, V> {
  using Base = RowWriter<W, M, V>;
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_from, Base::scratch_,
      Base::traffic_, Base::warp_;

 public:
  SHUTTLE_HD Receiver(const DispatchRole<W, M, V>& role, const Rings& rings, int batch, int start)
      : Base(role),
        scheduler_(warp_, rings, batch, start, scratch_.claims.in_rings.data(),
                   args_.batches_per_claim()) {}

  SHUTTLE_HD Step step() {
    const Batch batch =
        scheduler_.next([&](int source, int index) { return ring_of(source).readable(index); });
    if (batch.count == 0) return Step::finished();
    const int source = batch.ring;
    const auto readable = [&](int i) { return ring_of(source).readable(batch.first + i); };
    if (first_unready(warp_, batch.count, readable) >= 0)
      return Step::needs_rows_from(context_.local_peer(context_.local_rank_of(source)));
    mover_.acquire();

    const int piece = batch.first % args_.split.pieces;  // A batch is whole rows, or one piece.
    if (!list_pulled(batch, piece) || !list_their_rows(piece)) return Step::rejects(source);
    this->copy_scales(
        pulled_, piece, args_.fan_out(), ScaleSource::packed(nullptr, args_.scale_split),
        [&](int i) { return pulled(i).slot + args_.scales_in_slot(); },
        [](const auto&... /*all*/) {});
    if (SHUTTLE_FAULT(slot_freed_before_it_is_read)) return_credits(batch);
    if (args_.factors == nullptr) {
      mover_.fan_out(
          pulled_, args_.split.bytes(piece), [&](int i) { return pulled(i).slot; }, args_.fan_out(),
          [&](int i, int k) { return this->output(i, k, piece); });
    } else {
      for (int i = 0; i < pulled_; ++i) this->weigh(i, piece, pulled(i).slot);
    }
    return_credits(batch);
    scheduler_.drop();
    return Step::moved();
  }

 private:
  using Pulled = DispatchScratch<V>::Pulled;

  [[nodiscard]] SHUTTLE_HD Ring<V> ring_of(int source) const {
    return ring_from(context_.node_of(source), context_.local_rank_of(source));
  }
  [[nodiscard]] SHUTTLE_HD Pulled& pulled(int i) const { return scratch_.pulled[i]; }

  /// Finds the batch's pieces that are for this rank. False if one is out of range.
  SHUTTLE_HD bool list_pulled(const Batch& batch, int piece) {
    const int source = batch.ring;
    const int tokens = args_.routes.tokens_between(source, context_.rank);
    std::byte* slot = nullptr;
    int position = -1;
    bool valid = true;
    pulled_ = compact(
        warp_, batch.count,
        [&](int i) {
          slot = send_slot(context_, args_.ring, context_.node_of(source),
                           context_.local_rank_of(source), (batch.first + i) % args_.ring.slots);
          position = args_.meta(slot).position(context_.local_rank());
          traffic_ += sizeof(position);
          valid &= position < tokens;
          return valid && position >= 0;
        },
        [&](int at, int /*i*/) {
          pulled(at) = {slot, peers_.here[source].first + position};
          traffic_ += args_.split.bytes(piece) + args_.scale_split.bytes(piece) +
                      TokenMeta::bytes(args_.record.topk, 0);
        });
    return warp_.all(valid);
  }

  SHUTTLE_HD bool list_their_rows(int piece) {
    return this->list_rows(
        pulled_, piece, [&](int i) { return pulled(i).token; },
        [&](int i) { return args_.meta(pulled(i).slot).token(); },
        [&](int i, int k) { return args_.meta(pulled(i).slot).topk_entry(k); });
  }

  /// A mover has read a piece once it has written it on, so this need not wait for the stores.
  SHUTTLE_HD void return_credits(const Batch& batch) const {
    warp_.sync();  // Each credit must follow every thread's loads.
    for (const int i : strided(warp_, batch.count))
      ring_of(batch.ring).release(batch.first + i, peers_.here[batch.ring].pieces);
  }

  RingScheduler<W> scheduler_;
  int pulled_ = 0;
};

}  // namespace shuttle::protocol::throughput
