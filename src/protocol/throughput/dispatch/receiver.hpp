// The role that pulls this rank's tokens from the send rings, unless it receives them in place. It
// reads each once, and writes it to all of its rows, in whatever memory they lie.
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
  /// A row's factor has one gradient, to which its pieces must be added in order. So with factors
  /// one warp claims all the pieces of a token, and takes them one by one.
  SHUTTLE_HD Receiver(const DispatchRole<W, M, V>& role, const Rings& rings, int batch, int start)
      : Base(role),
        scheduler_(warp_, rings, batch, start, scratch_.claims.in_rings.data(),
                   args_.factors == nullptr ? 1 : args_.split.pieces) {}

  [[nodiscard]] SHUTTLE_HD std::uint64_t traffic() const { return traffic_; }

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
    if (!list_pulled(batch, piece) || !list_rows(source, piece)) return Step::rejects(source);
    copy_scales(source, piece);
    if (SHUTTLE_FAULT(slot_freed_before_it_is_read)) return_credits(batch);
    if (args_.factors == nullptr) {
      mover_.fan_out(
          pulled_, args_.split.bytes(piece), [&](int i) { return pulled(i).x; }, args_.fan_out(),
          [&](int i, int k) { return row(i, k) < 0 ? nullptr : output(row(i, k), piece); });
    } else {
      for (int i = 0; i < pulled_; ++i) weigh(i, piece);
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
  [[nodiscard]] SHUTTLE_HD std::byte* slot(int source, int index) const {
    return send_slot(context_, args_.ring, context_.node_of(source), context_.local_rank_of(source),
                     index);
  }
  [[nodiscard]] SHUTTLE_HD Pulled& pulled(int i) const { return scratch_.pulled[i]; }
  [[nodiscard]] SHUTTLE_HD std::int32_t& row(int i, int k) const {
    return scratch_.rows[i * args_.fan_out() + k];
  }
  [[nodiscard]] SHUTTLE_HD std::byte* output(int row, int piece) const {
    return args_.x_out + args_.split.offset(row, piece);
  }

  /// Finds the batch's pieces that are for this rank. False if one is out of range.
  SHUTTLE_HD bool list_pulled(const Batch& batch, int piece) {
    const int source = batch.ring;
    const int tokens = args_.routes.tokens_between(source, context_.rank);
    const bool own = source == context_.rank;
    const bool remote = context_.local_rank_of(source) != context_.local_rank();
    int position = -1;
    int token = 0;
    bool valid = true;
    pulled_ = compact(
        warp_, batch.count,
        [&](int i) {
          const TokenMeta meta = args_.meta(slot(source, batch.first + i));
          position = meta.position(context_.local_rank());
          token = own ? meta.token() : 0;
          traffic_ += remote ? sizeof(position) : 0;
          valid &= position < tokens && (!own || (token >= 0 && token < args_.routes.tokens));
          return valid && position >= 0;
        },
        [&](int at, int i) {
          const int index = batch.first + i;
          pulled(at) = {own ? args_.x + args_.split.offset(token, piece) : slot(source, index),
                        index, peers_.here[source].first + position};
          if (!remote) return;
          traffic_ += args_.split.bytes(piece) + args_.scale_split.bytes(piece) +
                      TokenMeta::bytes(args_.record.topk, 0);
        });
    return warp_.all(valid);
  }

  /// Lists those pieces' rows. A token's first piece also brings its ids and weights. False if a
  /// row or an id is out of range.
  SHUTTLE_HD bool list_rows(int source, int piece) {
    const bool expert_major = args_.routes.expert_major;
    const int bad = for_each_topk_slot(
        warp_, context_, args_, pulled_,
        [&](int i, int k) -> ReceivedSlot {
          const TokenMeta meta = args_.meta(slot(source, pulled(i).index));
          const TopkEntry entry = k < args_.record.topk ? meta.topk_entry(k) : TopkEntry{-1, -1, 0};
          const bool here = entry.owner == context_.rank;
          return {here ? entry.target : kNoExpert, here ? entry.weight : 0, meta.token()};
        },
        [&](int i, int k, const ReceivedSlot& received) {
          if (expert_major || k == 0) row(i, k) = expert_major ? received.target : pulled(i).token;
          if (piece == 0) args_.unpack(pulled(i).token, k, received);
        });
    return warp_.all(bad < 0);
  }

  SHUTTLE_HD void copy_scales(int source, int piece) {
    const RowSplit& split = args_.scale_split;
    if (split.bytes(piece) == 0) return;
    with_unit(widest_unit(split.row_bytes), [&]<typename U>(U /*unit*/) {
      const int units = split.bytes(piece) / U::kSize;
      pipeline(
          warp_, pulled_ * units,
          [&](int job) {
            return U::load(slot(source, pulled(job / units).index) + args_.scales_in_slot() +
                           job % units * U::kSize);
          },
          [&](int job, const U& value) {
            for (int k = 0; k < args_.fan_out(); ++k) {
              const int to = row(job / units, k);
              if (to >= 0)
                value.store(args_.scales_out + split.offset(to, piece) + job % units * U::kSize);
            }
          });
    });
  }

  /// The backward pass of a combine with factors, for one piece of a token's gradient.
  SHUTTLE_HD void weigh(int i, int piece) {
    mover_.weigh(
        args_.type, pulled(i).x, args_.split.bytes(piece), args_.fan_out(),
        [&](int k) -> WeightedRow {
          const int to = row(i, k);
          if (to < 0) return {};
          const std::byte* combined = args_.combined_rows;
          return {output(to, piece), args_.factors[to],
                  combined == nullptr ? nullptr : combined + args_.split.offset(to, piece)};
        },
        [&](int k, float dot) {
          float& total = args_.factor_gradients[row(i, k)];
          total = piece == 0 ? dot : total + dot;
        });
  }

  /// A mover has read a piece once it has written it on, so this need not wait for the stores.
  SHUTTLE_HD void return_credits(const Batch& batch) const {
    warp_.sync();  // Each credit must follow every thread's loads.
    for (const int i : strided(warp_, batch.count))
      ring_of(batch.ring).release(batch.first + i, peers_.here[batch.ring].pieces);
  }

  RingScheduler<W> scheduler_;
  int pulled_ = 0;
  std::uint64_t traffic_ = 0;
};

}  // namespace shuttle::protocol::throughput
