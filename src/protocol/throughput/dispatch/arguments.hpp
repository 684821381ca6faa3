// What dispatch's stages are given, and the record that travels beside each token.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/base/vector_access.hpp"
#include "protocol/throughput/transfer.hpp"

namespace shuttle::protocol::throughput {

/// The most rows that a role writes on its own rank in one step.
inline constexpr int kMaxBatchRows = 4 * kMaxTopK;

/// A token's small data for a rank that receives in place, as 32-bit words: its slots' local
/// experts or -1, their weights, and its index on the source.
///
/// Records land in the window, and the receiver unpacks them. So only the payload needs the heap,
/// and the small results that callers keep until the backward pass do not fragment it.
struct RecordShape {
  FastDivisor topk;

  [[nodiscard]] SHUTTLE_HD constexpr int weight_word(int slot) const { return topk + slot; }
  [[nodiscard]] SHUTTLE_HD constexpr int token_word() const { return 2 * topk; }
  /// Whole 32-byte sectors, so that no two senders write parts of one.
  [[nodiscard]] SHUTTLE_HD constexpr int words() const { return round_up(2 * topk + 1, 8); }
  [[nodiscard]] SHUTTLE_HD constexpr int bytes() const { return words() * 4; }
};

/// Scales of any strides. A row of them is a sequence of units, of the widest size that those
/// allow.
template <typename Byte>
struct ScaleArray {
  Byte* data;
  std::int64_t row_stride;   // In bytes.
  std::int64_t unit_stride;  // In bytes.
  int unit;

  /// Row-major, with no gaps.
  SHUTTLE_HD static ScaleArray packed(Byte* data, const RowSplit& split) {
    const int unit = widest_unit(split.row_bytes | split.piece_bytes);
    return {data, split.row_bytes, unit, unit};
  }

  /// From a row's start to the byte that is `offset` into it once it is packed.
  [[nodiscard]] SHUTTLE_HD std::int64_t offset_in_row(std::int64_t offset) const {
    return (offset >> lowest_bit(unit)) * unit_stride + (offset & (unit - 1));
  }
  [[nodiscard]] SHUTTLE_HD Byte* at(std::int64_t row, std::int64_t offset) const {
    return data + row * row_stride + offset_in_row(offset);
  }
  /// The rest of that row, from a whole unit on.
  [[nodiscard]] SHUTTLE_HD ScaleArray from(std::int64_t row, std::int64_t offset) const {
    return {at(row, offset), row_stride, unit_stride, unit};
  }
};
using ScaleSource = ScaleArray<const std::byte>;

/// One top-k slot of a token. Its target is a local expert or, in expert-major order, a row. A slot
/// that repeats an earlier slot's row has it `flipped`.
struct TopkEntry {
  std::int32_t owner;
  std::int32_t target;
  std::uint32_t weight;
};

/// The same, as one rank receives it. The target is -1 if the slot's expert is on another rank.
struct ReceivedSlot {
  std::int32_t target;
  std::uint32_t weight;
  std::int32_t source_token;
};

/// What follows a piece in a send ring or an RDMA ring: all that is needed to deliver it in a node.
class TokenMeta {
 public:
  SHUTTLE_HD TokenMeta(std::byte* start, int topk)
      : words_(reinterpret_cast<std::int32_t*>(start)), topk_(topk) {}

  SHUTTLE_HD static int bytes(int topk, int local_ranks) {
    return 4 * (1 + local_ranks) + topk * static_cast<int>(sizeof(TopkEntry));
  }

  [[nodiscard]] SHUTTLE_HD std::int32_t& token() const { return words_[0]; }
  [[nodiscard]] SHUTTLE_HD TopkEntry& topk_entry(int slot) const {
    return reinterpret_cast<TopkEntry*>(words_ + 1)[slot];
  }
  /// The token's position among those that the local rank receives from its source, or -1.
  [[nodiscard]] SHUTTLE_HD std::int32_t& position(int local_rank) const {
    return reinterpret_cast<std::int32_t*>(&topk_entry(topk_))[local_rank];
  }

 private:
  std::int32_t* words_;
  int topk_;
};

struct DispatchArgs : CommonArgs {
  RowSplit scale_split;
  RecordShape record;
  int max_batch;                // The most pieces whose rows a warp can list.
  std::int64_t records_offset;  // In the window, after the send rings.

  /// Null, or the only tokens that go anywhere, all within the node. There are `tokens_into_node`
  /// of them, and a batch is one piece. The others then cost no slot of the send ring.
  const std::int32_t* sent_tokens;

  const std::byte* x;
  Encoding encoding;  // With a format, `split` is of the encoded rows,
  int input_ratio;    // and `x` is so many times their size.
  ScaleSource scales;
  IdArray<const void> ids;       // Rank-major only.
  const std::uint32_t* weights;  // FP32 bits, or null.

  std::byte* x_out;
  ScaleArray<std::byte> scales_out;
  IdArray<void> ids_out;
  std::uint32_t* weights_out;
  std::int32_t* sources_out;
  std::int32_t* counts_out;
  std::int64_t* padded_counts_out;
  std::int32_t* source_ends_out;
  std::int32_t* total_counts;

  // For the backward pass of a combine with factors; see `RowFactors`. Otherwise null.
  const float* factors;
  const std::byte* combined_rows;
  float* factor_gradients;
  Type type;

  bool clears_spare_rows;
  bool tentative;  // The outputs were allocated before the host knew how many rows would come.

  /// Whether that guess was too low. Every stage then returns before it has written anything, a
  /// header included, so that peers see only the dispatch that the host makes next.
  [[nodiscard]] SHUTTLE_HD bool guessed_too_low() const {
    return tentative && routes.summary->rows_in > header.rows_held;
  }

  /// The most rows that a token has on one rank.
  [[nodiscard]] SHUTTLE_HD int fan_out() const {
    return routes.expert_major ? int{record.topk} : 1;
  }

  /// A row's factor has one gradient, to which its pieces must be added in order. So with factors
  /// one warp claims all the pieces of a token, and takes them one by one.
  [[nodiscard]] SHUTTLE_HD int batches_per_claim() const {
    return factors == nullptr || SHUTTLE_FAULT(gradient_added_by_several_warps) ? 1
                                                                                : int{split.pieces};
  }

  // A slot holds a piece of the row, the same piece of the scales, and the TokenMeta.
  [[nodiscard]] SHUTTLE_HD int scales_in_slot() const { return split.piece_bytes; }
  [[nodiscard]] SHUTTLE_HD int meta_in_slot() const {
    return round_up(split.piece_bytes + scale_split.piece_bytes, 32);
  }
  [[nodiscard]] SHUTTLE_HD TokenMeta meta(std::byte* slot) const {
    return {slot + meta_in_slot(), record.topk};
  }

  /// Whether peers write this rank's rows in place. Its window then also holds one record
  /// per received token and, after those, the scales if their tensor is column-major or not in the
  /// heap.
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD bool receives_in_place(const Context<V>& context) const {
    const Summary& summary = *routes.summary;
    return header.x_offset != kNotInHeap &&
           window_holds(context, header, summary.tokens_in, summary.rows_in);
  }
  /// Whether a local peer that asks to receive in place has the room for that.
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD bool fits_in_place(const HeapContext<V>& context, int local_rank,
                                              const CallHeader& theirs) const {
    const int tokens = routes.first_token(context.ranks, context.local_peer(local_rank));
    return theirs.x_offset == kNotInHeap ||
           (!routes.expert_major && window_holds(context, theirs, tokens, theirs.rows_needed) &&
            heap_holds(context, local_rank, theirs.scales_offset, theirs.rows_needed,
                       scale_split.row_bytes));
  }
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD bool window_holds(const Context<V>& context, const CallHeader& receiver,
                                             int tokens, std::int64_t rows) const {
    const std::int64_t scales = stages_scales(receiver) ? rows * scale_split.row_bytes : 0;
    return record_offset(tokens) + scales <= context.window_bytes;
  }
  [[nodiscard]] SHUTTLE_HD static bool stages_scales(const CallHeader& receiver) {
    return receiver.scales_offset == kNotInHeap;
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t record_offset(int token) const {
    return records_offset + std::int64_t{token} * record.bytes();
  }
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD std::byte* staged_scales(const Context<V>& context,
                                                    int local_rank) const {
    return context.window(local_rank) +
           record_offset(routes.first_token(context.ranks, context.local_peer(local_rank)));
  }

  /// Writes slot `k` of the received `token` to the small outputs. Without ids, slot 0 stands for
  /// the token.
  SHUTTLE_HD void unpack(int token, int k, const ReceivedSlot& slot) const {
    const std::int64_t entry = std::int64_t{token} * record.topk + k;
    if (routes.expert_major) {
      token_rows.rows[entry] = slot.target;
      if (slot.target < 0) return;  // So each row has one writer.
      if (weights_out != nullptr) weights_out[slot.target] = slot.weight;
      if (sources_out != nullptr) sources_out[slot.target] = slot.source_token;
      return;
    }
    if (k == 0 && sources_out != nullptr) sources_out[token] = slot.source_token;
    if (record.topk == 0) return;
    ids_out.set(entry, slot.target);
    if (weights_out != nullptr) weights_out[entry] = slot.weight;
  }
};

/// Calls `use(i, k, load(i, k))` for each top-k slot of `count` received tokens, and for slot 0 if
/// they have no ids. Returns an i, among this thread's, whose target is out of range, or -1.
template <ThreadSet C, Variant V, typename Load, typename Use>
[[nodiscard]] SHUTTLE_HD int for_each_topk_slot(const C& threads, const Context<V>& context,
                                                const DispatchArgs& args, int count, Load load,
                                                Use use) {
  // A power of two of jobs per token spares the divisions, which would be most of the work.
  const int topk = args.record.topk;
  const int shift = bits_for(topk);
  const int mask = (1 << shift) - 1;
  const int targets = args.routes.expert_major ? static_cast<int>(args.header.rows_held)
                                               : args.routes.placement.count(context.rank);
  const int lowest = args.routes.expert_major ? flipped(targets - 1) : kNoExpert;
  int bad = -1;
  pipeline(
      threads, count << shift,
      [&](int job) { return load(job >> shift, (job & mask) < topk ? job & mask : 0); },
      [&](int job, const ReceivedSlot& slot) {
        if ((job & mask) >= max(topk, 1)) return;
        if (topk > 0 && (slot.target >= targets || slot.target < lowest)) {
          bad = job >> shift;
        } else {
          use(job >> shift, job & mask, slot);
        }
      });
  return bad;
}

}  // namespace shuttle::protocol::throughput
