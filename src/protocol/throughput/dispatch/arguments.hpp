// What dispatch's stages are given, and the record that travels beside each token.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/transfer.hpp"

namespace shuttle::protocol::throughput {

/// A token's small data, as 32-bit words: its slots' targets, their weights, and its index on the
/// source. A target is a local expert or, in expert-major order, a row; it is -1 if the slot's
/// expert is on another rank. A slot that repeats an earlier slot's row has it `flipped`.
///
/// Records always land in the window, and the receiver unpacks them. So only the payload needs the
/// heap, and the small results that callers keep until the backward pass do not fragment it.
struct RecordShape {
  int topk;

  [[nodiscard]] SHUTTLE_HD constexpr int weight_word(int slot) const { return topk + slot; }
  [[nodiscard]] SHUTTLE_HD constexpr int token_word() const { return 2 * topk; }
  /// Whole 32-byte sectors, so that no two senders write parts of one.
  [[nodiscard]] SHUTTLE_HD constexpr int words() const { return round_up(2 * topk + 1, 8); }
  [[nodiscard]] SHUTTLE_HD constexpr int bytes() const { return words() * 4; }
};

/// Scales of any strides, read in units of the widest size that they allow.
struct ScaleSource {
  const std::byte* data;
  std::int64_t row_stride;   // In bytes.
  std::int64_t unit_stride;  // In bytes.
  int unit;

  /// Those of a token, from the byte that is `offset` into a row of them once they are packed.
  [[nodiscard]] SHUTTLE_HD ScaleSource from(int token, std::int64_t offset) const {
    const int units = static_cast<int>(offset) >> lowest_bit(unit);
    return {data + token * row_stride + units * unit_stride, row_stride, unit_stride, unit};
  }
};

/// One top-k slot of a token.
struct TopkEntry {
  std::int32_t owner;
  std::int32_t target;
  std::uint32_t weight;
};

/// What follows a piece in an RDMA ring's slot: all that the forwarder needs to deliver it.
class ForwardMeta {
 public:
  SHUTTLE_HD ForwardMeta(std::byte* start, int topk)
      : words_(reinterpret_cast<std::int32_t*>(start)), topk_(topk) {}

  static int bytes(int topk, int local_ranks) {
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

  const std::byte* x;
  ScaleSource scales;
  IdArray<const void> ids;       // Rank-major only.
  const std::uint32_t* weights;  // FP32 bits, or null.

  std::byte* x_out;
  std::byte* scales_out;
  IdArray<void> ids_out;
  std::uint32_t* weights_out;
  std::int32_t* sources_out;
  std::int32_t* counts_out;
  std::int32_t* source_ends_out;
  std::int32_t* total_counts;
  bool tentative;  // The outputs were allocated before the host knew how many rows would come.

  /// Whether that guess was too low. Every stage then returns before it has written anything, a
  /// header included, so that peers see only the dispatch that the host makes next.
  [[nodiscard]] SHUTTLE_HD bool guessed_too_low() const {
    return tentative && routes.summary->rows_in > header.rows_held;
  }

  // A slot holds a piece of the row, the same piece of the scales, and the record. In an RDMA ring
  // it has a ForwardMeta in place of the record.
  [[nodiscard]] SHUTTLE_HD int scales_in_slot() const { return split.piece_bytes; }
  [[nodiscard]] SHUTTLE_HD int record_in_slot() const {
    return round_up(split.piece_bytes + scale_split.piece_bytes, 32);
  }
  [[nodiscard]] SHUTTLE_HD int slot_content_bytes() const {
    return record_in_slot() + record.bytes();
  }

  [[nodiscard]] SHUTTLE_HD ForwardMeta forward_meta(std::byte* slot) const {
    return {slot + record_in_slot(), record.topk};
  }

  /// Whether peers write this rank's rows in place. Its window then holds no rings, but one record
  /// per received token and, after those, the scales if their tensor is not in the heap.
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
           (window_holds(context, theirs, tokens, theirs.rows_needed) &&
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
    return static_cast<std::int64_t>(token) * record.bytes();
  }
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD std::byte* staged_scales(const Context<V>& context,
                                                    int local_rank) const {
    return context.window(local_rank) +
           record_offset(routes.first_token(context.ranks, context.local_peer(local_rank)));
  }
};

/// Unpacks `count` records, which `record_at(i)` finds, of the received tokens from `first` on.
/// Returns a token, among this thread's, whose target is out of range, or -1.
template <ThreadSet C, Variant V, typename RecordAt>
[[nodiscard]] SHUTTLE_HD int unpack_records(const C& threads, const Context<V>& context,
                                            const DispatchArgs& args, int first, int count,
                                            RecordAt record_at) {
  struct Slot {
    std::int32_t target;
    std::uint32_t weight;
    std::int32_t token;
  };
  // A power of two of jobs per record spares the divisions, which would be most of the work.
  // Without ids there is still one job, for the token's index.
  const RecordShape shape = args.record;
  int shift = 0;
  while (1 << shift < shape.topk) ++shift;
  const int mask = (1 << shift) - 1;
  const int targets = args.routes.expert_major ? static_cast<int>(args.header.rows_held)
                                               : args.routes.placement.count(context.rank);
  const int lowest = args.routes.expert_major ? flipped(targets - 1) : kNoExpert;
  int bad = -1;
  pipeline(
      threads, count << shift,
      [&](int job) {
        const auto* words = reinterpret_cast<const std::uint32_t*>(record_at(job >> shift));
        const int slot = (job & mask) < shape.topk ? job & mask : 0;
        return Slot{static_cast<std::int32_t>(words[slot]), words[shape.weight_word(slot)],
                    static_cast<std::int32_t>(words[shape.token_word()])};
      },
      [&](int job, const Slot& slot) {
        const int token = first + (job >> shift);
        if (!args.routes.expert_major && (job & mask) == 0 && args.sources_out != nullptr) {
          args.sources_out[token] = slot.token;
        }
        if ((job & mask) >= shape.topk) return;
        if (slot.target >= targets || slot.target < lowest) {
          bad = token;
          return;
        }
        const std::int64_t entry = static_cast<std::int64_t>(token) * shape.topk + (job & mask);
        if (!args.routes.expert_major) {
          args.ids_out.set(entry, slot.target);
          if (args.weights_out != nullptr) args.weights_out[entry] = slot.weight;
          return;
        }
        args.token_rows.rows[entry] = max(slot.target, flipped(slot.target));
        if (slot.target < 0) return;  // So each row has one writer.
        if (args.weights_out != nullptr) args.weights_out[slot.target] = slot.weight;
        if (args.sources_out != nullptr) args.sources_out[slot.target] = slot.token;
      });
  return bad;
}

}  // namespace shuttle::protocol::throughput
