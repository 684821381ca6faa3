// How a dispatch's roles write this rank's own results, unless it receives them in place.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/base/vector_access.hpp"
#include "protocol/format/format.hpp"
#include "protocol/throughput/dispatch/arguments.hpp"
#include "protocol/throughput/worker.hpp"

namespace shuttle::protocol::throughput {

/// A piece that is encoded has at most kPieceBytes channels.
inline constexpr auto kMaxPieceScaleBytes = [] {
  std::int64_t words = 0;
  for (const Format& format : kFormats) words = max(words, format.scale_words(kPieceBytes));
  return words * kScaleWordBytes;
}();

/// One warp's lists. All but its claims last for one step.
template <Variant V>
struct DispatchScratch {
  /// A piece of the Receiver's batch that is for this rank.
  struct Pulled {
    std::byte* slot;
    std::int32_t token;  // Among those that this rank receives.
  };

  WarpClaims<V> claims;
  std::array<std::int32_t, kMaxBatchRows> rows;  // [piece][DispatchArgs::fan_out]; negative: none.
  // The Scatterer's. Across nodes it takes one piece at a time.
  std::array<TopkEntry, V::kMustSpanNodes ? kMaxTopK : kMaxBatchRows>
      topk_entries;                                               // [piece][slot]
  std::array<std::int32_t, max(kMaxRanksPerNode, 64)> positions;  // [piece][local rank]
  union {
    std::array<Pulled, kMaxBatch> pulled;
    /// Of the pieces that the Sender has just encoded.
    alignas(16) std::array<std::byte, kMaxPieceScaleBytes> scales;
  };
};

template <Warp W, Mover M, Variant V>
using DispatchRole = Role<W, M, V, DispatchArgs, DispatchScratch<V>>;

/// It works on the same piece of some tokens, which `i` counts.
template <Warp W, Mover M, Variant V>
class RowWriter : public DispatchRole<W, M, V> {
  using Base = DispatchRole<W, M, V>;

 protected:
  using Base::args_, Base::context_, Base::mover_, Base::scratch_, Base::warp_;

  SHUTTLE_HD explicit RowWriter(const Base& role) : Base(role) {}

  /// Null if the token has no `k`-th row.
  [[nodiscard]] SHUTTLE_HD std::byte* output(int i, int k, int piece) const {
    return row(i, k) < 0 ? nullptr : args_.x_out + args_.split.offset(row(i, k), piece);
  }

  /// Lists the rows of `count` tokens. The first piece also brings their ids and weights. False if
  /// a row or an id is out of range. `token_at(i)` counts among the tokens that this rank receives,
  /// or is -1 for one that it does not. `index_at(i)` counts on their source.
  template <typename TokenAt, typename IndexAt, typename EntryAt>
  SHUTTLE_HD bool list_rows(int count, int piece, TokenAt token_at, IndexAt index_at,
                            EntryAt entry_at) {
    const bool expert_major = args_.routes.expert_major;
    const int bad = for_each_topk_slot(
        warp_, context_, args_, count,
        [&](int i, int k) -> ReceivedSlot {
          const TopkEntry entry = k < args_.record.topk ? entry_at(i, k) : TopkEntry{-1, -1, 0};
          const bool here = entry.owner == context_.rank;
          return {here ? entry.target : kNoExpert, here ? entry.weight : 0, index_at(i)};
        },
        [&](int i, int k, const ReceivedSlot& received) {
          const int token = token_at(i);
          if (expert_major || k == 0)
            row(i, k) = expert_major && token >= 0 ? received.target : token;
          if (piece == 0 && token >= 0) args_.unpack(token, k, received);
        });
    warp_.sync();
    return warp_.all(bad < 0);
  }

  /// Copies the pieces' scales to the `rows` listed rows of each. `from(i)` is the address of a
  /// piece's first, and `source` tells how they go on. `also(i, offset, unit)` gets every unit too.
  template <typename From, typename Also>
  SHUTTLE_HD void copy_scales(int count, int piece, int rows, const ScaleSource& source, From from,
                              Also also) {
    const RowSplit& split = args_.scale_split;
    const ScaleArray<std::byte>& out = args_.scales_out;
    const int bytes = split.bytes(piece);
    if (bytes == 0) return;
    with_unit(rows == 0 ? source.unit : min(source.unit, out.unit), [&]<typename U>(U /*unit*/) {
      // A power of two of jobs for each piece spares the divisions.
      const int shift = bits_for(bytes / U::kSize);
      const auto offset_of = [&](int job) { return (job & ((1 << shift) - 1)) * U::kSize; };
      pipeline(
          warp_, count << shift,
          [&](int job) {
            const int offset = min(offset_of(job), bytes - U::kSize);
            return U::load(from(job >> shift) + source.offset_in_row(offset));
          },
          [&](int job, const U& value) {
            if (offset_of(job) >= bytes) return;
            std::byte* const column = out.at(0, split.offset(0, piece) + offset_of(job));
            for (const int k : range(rows)) {
              const int to = row(job >> shift, k);
              if (to >= 0) value.store(column + to * out.row_stride);
            }
            also(job >> shift, offset_of(job), value);
          });
    });
  }

  /// The backward pass of a combine with factors, for one piece of a token's gradient.
  SHUTTLE_HD void weigh(int i, int piece, const std::byte* from) {
    mover_.weigh(
        args_.type, from, args_.split.bytes(piece), args_.fan_out(),
        [&](int k) -> WeightedRow {
          const int to = row(i, k);
          if (to < 0) return {};
          const std::byte* combined = args_.combined_rows;
          return {output(i, k, piece), args_.factors[to],
                  combined == nullptr ? nullptr : combined + args_.split.offset(to, piece)};
        },
        [&](int k, float dot) {
          float& total = args_.factor_gradients[row(i, k)];
          total = piece == 0 ? dot : total + dot;
        });
  }

 private:
  [[nodiscard]] SHUTTLE_HD std::int32_t& row(int i, int k) const {
    return scratch_.rows[i * args_.fan_out() + k];
  }
};

}  // namespace shuttle::protocol::throughput
