// A low-latency dispatch's receive. The entries of the sources' lists go to the warps round-robin.
// A warp copies each entry's row from its slot to its expert's rows in the output, and records in
// the handle where combine must return it.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "protocol/low_latency/mover.hpp"
#include "protocol/low_latency/receive.hpp"

namespace shuttle::protocol::low_latency {

template <Variant V>
struct DispatchReceiveScratch {
  std::array<std::int32_t, kMaxExperts + 2 * V::kRanks> counts;  // As in a NodeHeaders.
};

template <Block B, Variant V>
class Packer {
 public:
  SHUTTLE_HD Packer(const B& block, const Receive<V>& receive, const DispatchArgs& args,
                    DispatchReceiveScratch<V>& scratch)
      : block_(block),
        receive_(receive),
        context_(receive.call().context()),
        args_(args),
        scratch_(scratch),
        local_(args.routes.placement.count(context_.rank)) {}

  /// Loads the counts into the scratch. They are valid only after `headers_match`, which is also
  /// the barrier that they need. Returns a source with a count out of range, or -1.
  [[nodiscard]] SHUTTLE_HD int load_counts() const {
    int suspect = -1;
    for (const int i : strided(block_, context_.ranks * (local_ + 1))) {
      const std::int32_t rows = counts_in_lists(context_)
                                    ? listed_count(i / (local_ + 1), i % (local_ + 1))
                                    : receive_.call().node_headers(context_.rank).counts[i];
      scratch_.counts[i] = rows;
      if (in_range(rows, args_.routes.max_tokens + 1)) continue;  // Most need no division.
      const bool total = i % (local_ + 1) == local_;
      if (!total || !in_range(rows, max_entries() + 1)) suspect = i / (local_ + 1);
    }
    return suspect;
  }

  /// With flagged packets: waits for the lists, loads the counts, and waits for the rows that this
  /// block will pack. The index block waits for all rows, since it declares the whole call
  /// received. False if the call has failed.
  [[nodiscard]] SHUTTLE_HD bool await_packets(PieceIterator piece) const {
    const Call<V>& call = receive_.call();
    SpinWait spin_wait;
    bool arrived = true;
    for (const int source : strided(block_, context_.ranks)) {
      const int rows =
          context_.same_node(source) ? 0 : min(call.net_header(source).rows, max_entries());
      for (const int packet :
           range(rows <= 0 ? 0 : args_.staging.list_extent(rows) / kPacketBytes)) {
        arrived = arrived && await_packet(call, spin_wait, source, list_of(source), packet);
      }
    }
    if (!block_.all(arrived) || !receive_.accepts(block_, load_counts())) return false;

    const int packets = args_.staging.slot_bytes() / kPacketBytes;
    const auto await_row = [&](int number, int packet) {
      const auto [source, index] = find(number);
      if (source < 0 || context_.same_node(source)) return true;
      const Entry entry = entry_of(source, index);
      return entry.token >= args_.routes.max_tokens ||  // `pack_rows` rejects it.
             await_packet(call, spin_wait, source, slot_of(source, entry), packet);
    };
    const int rows = rows_before(context_.ranks, local_);
    if (is_index_block(block_)) {
      for (const int i : strided(block_, rows * packets))
        arrived = arrived && await_row(i / packets, i % packets);
    } else {
      for (; piece.row() < rows; piece.advance()) {
        for (const int packet : strided(block_.warp(), packets))
          arrived = arrived && await_row(piece.row(), packet);
      }
    }
    return block_.all(arrived);
  }

  /// Together the blocks prefetch the start of every list, while the counts are being loaded.
  SHUTTLE_HD void prefetch_entries() const {
    constexpr int kLineEntries = kSlotAlignment / sizeof(Entry);
    const int line = block_.index() / args_.routes.placement.by_ranks;
    if (line * kLineEntries >= args_.routes.max_tokens * args_.routes.topk) return;
    prefetch(list_of(block_.index() - line * context_.ranks) +
             args_.staging.entry<V>(line * kLineEntries));
  }

  /// Returns a source that listed a row out of range, or -1. Such a row still gets a Return, so
  /// that the handle is safe to use.
  template <Mover M>
  [[nodiscard]] SHUTTLE_HD int pack_rows(M& mover, PieceIterator piece) const {
    for (int culprit = -1;; piece.advance()) {
      const auto [source, index] = find(piece.row());
      if (source < 0) return culprit;
      const Entry entry = entry_of(source, index);
      // The checks wait until the loads are in flight.
      const std::byte* slot = slot_of(source, entry);
      mover.fetch(slot + in_packets(piece.offset()), piece.bytes(), false);
      const Vector scales = load_scales(slot, block_.warp().thread_rank());

      const int packed = rows_before(source, min<int>(entry.expert, local_)) + entry.index;
      if (entry.token >= args_.routes.max_tokens || entry.expert >= local_ ||
          entry.slot >= args_.routes.topk || entry.index >= args_.routes.max_tokens) {
        record_return(piece.row(), 0, source, {});
        culprit = source;
        continue;
      }
      const int row = entry.expert * args_.routes.capacity() + packed;
      if (piece.offset() == 0) {
        record_return(piece.row(), row, source, entry);
        copy_scales(slot, scales, entry.expert, packed);
      }
      std::byte* to = args_.x_out + std::int64_t{row} * args_.data_bytes;
      mover.scatter(1, [&](int /*only*/) { return to; }, piece.offset());
    }
  }

  /// Writes the counts and the handle's summary. For one warp of the index block. A call that was
  /// not `received` gives no rows and no handle.
  SHUTTLE_HD void publish(bool received) const {
    const auto warp = block_.warp();
    received = warp.all(!is_leader(warp) || receive_.settle(received)) && received;
    for (const int expert : strided(warp, local_)) {
      int rows = 0;
      for (const int source : range(context_.ranks)) {
        const int run = received ? count(source, expert) : 0;
        const std::int64_t packed_run = std::int64_t{rows} << 32U | run;
        if (args_.runs != nullptr) args_.runs[expert * context_.ranks + source] = packed_run;
        rows += run;
      }
      args_.counts[expert] = args_.routes.counts[expert] = rows;
      if (args_.total_counts != nullptr) args_.total_counts[expert] += rows;
    }
    for (const int source : strided(warp, received && context_.masking() ? context_.ranks : 0)) {
      args_.routes.absent[source] = context_.masked(source);
    }
    if (!is_leader(warp)) return;
    *args_.routes.summary = received ? args_.routes.summarise(handle_id(receive_.call()), context_,
                                                              rows_before(context_.ranks, local_))
                                     : Summary{};
  }

 private:
  struct Listed {
    int source;  // -1 past the last entry.
    int index;
  };

  SHUTTLE_HD static bool in_range(int value, int bound) {
    return static_cast<unsigned>(value) < static_cast<unsigned>(bound);
  }
  [[nodiscard]] SHUTTLE_HD int in_packets(int byte) const {
    return args_.packet_layout.in<V>()(byte);
  }
  /// The most entries that one source can list.
  [[nodiscard]] SHUTTLE_HD int max_entries() const {
    return args_.routes.max_tokens * min(args_.routes.topk, local_);
  }

  [[nodiscard]] SHUTTLE_HD std::int32_t listed_count(int source, int expert) const {
    if (context_.masked(source)) return 0;
    const auto rows = load_whole<std::int32_t>(list_of(source) + args_.staging.count<V>(expert));
    // An empty list does not cross the network, so what lies here may be an older call's.
    return !context_.spans_nodes() || receive_.call().net_header(source).rows > 0 ? rows : 0;
  }

  [[nodiscard]] SHUTTLE_HD std::byte* list_of(int source) const {
    return receive_.staging_buffer(source) +
           args_.staging.list(context_.pair_index(source, context_.rank));
  }
  [[nodiscard]] SHUTTLE_HD Entry entry_of(int source, int index) const {
    return load_whole<Entry>(list_of(source) + args_.staging.entry<V>(index));
  }
  [[nodiscard]] SHUTTLE_HD std::byte* slot_of(int source, const Entry& entry) const {
    return receive_.staging_buffer(source) +
           args_.staging.slot(source, min<int>(entry.token, args_.routes.max_tokens - 1));
  }

  /// With `local_` for the expert, these two count the rows of all.
  [[nodiscard]] SHUTTLE_HD int count(int source, int expert) const {
    return scratch_.counts[source * (local_ + 1) + expert];
  }
  [[nodiscard]] SHUTTLE_HD int rows_before(int source, int expert) const {
    int rows = 0;
    for (const int earlier : range(source)) rows += count(earlier, expert);
    return rows;
  }

  /// Finds entry `number` of all sources' lists. Sources are staggered, since combine sends in the
  /// same order.
  [[nodiscard]] SHUTTLE_HD Listed find(int number) const {
    for (const int step : range(context_.ranks)) {
      const int source = context_.staggered(step);
      if (number < count(source, local_)) return {source, number};
      number -= count(source, local_);
    }
    return {-1, 0};
  }

  SHUTTLE_HD void record_return(int number, int row, int source, const Entry& entry) const {
    if (!is_leader(block_.warp())) return;
    store_whole(&args_.routes.returns[number], Return::to(source, entry, row));
    if (args_.source_tokens != nullptr) args_.source_tokens[row] = entry.token;
  }

  /// A thread takes four words at a time, of which the last may lie past the row's end.
  [[nodiscard]] SHUTTLE_HD Vector load_scales(const std::byte* slot, int quad) const {
    return 4 * quad < args_.extra_words
               ? Vector::load(slot + in_packets(args_.data_bytes + quad * kVectorBytes))
               : Vector{};
  }

  /// `held` is this thread's first four.
  SHUTTLE_HD void copy_scales(const std::byte* slot, Vector held, int expert, int packed) const {
    const auto warp = block_.warp();
    const std::int64_t step = args_.scale_index.word_step();
    for (const int quad : strided(warp, ceil_div(args_.extra_words, 4))) {
      std::uint32_t* to =
          args_.scales_out + args_.scale_index.first(expert, packed) + 4 * quad * step;
      const auto words = std::bit_cast<std::array<std::uint32_t, 4>>(held);
      const int left = args_.scale_words - 4 * quad;
      SHUTTLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (i < left) to[i * step] = words[i] & (i + 1 == left ? args_.last_word_mask : ~0U);
        if (i == left && args_.token_scales_out != nullptr)
          args_.token_scales_out[expert * args_.routes.capacity() + packed] = words[i];
      }
      held = load_scales(slot, quad + warp.size());
    }
  }

  B block_;
  const Receive<V>& receive_;
  const Context<V>& context_;
  const DispatchArgs& args_;
  DispatchReceiveScratch<V>& scratch_;
  int local_;  // The number of local experts.
};

template <Block B, Mover M, Variant V>
SHUTTLE_HD void run_dispatch_receive(const B& block, M& mover, const Context<V>& context,
                                     const DispatchArgs& args, DispatchReceiveScratch<V>& scratch) {
  const PieceIterator piece(args.row_split, warp_index(block), warp_count(block));
  pdl_wait();
  const Receive receive(context, Operation::kLowLatencyDispatch, args);
  const Packer packer(block, receive, args, scratch);
  const auto overruled = [&] { return !is_index_block(block) && receive.overruled(block); };
  bool received = receive.has_sends(block) || overruled();
  int suspect = -1;
  if (received && !context.flagged_packets()) {
    if (is_leader(middle_half(backwards(block))))
      packer.prefetch_entries();  // This thread has no other load to wait for.
    suspect = packer.load_counts();
  }
  const auto handle = [&] { return handle_id(receive.call()); };
  const auto reject = [&](int source) { receive.call().reject(source); };
  received = received && receive.headers_match(block, handle, suspect, reject);
  // A block that is overruled waits again. That ends at once, since the index block has seen every
  // flag.
  while (received && context.flagged_packets() && !packer.await_packets(piece))
    received = overruled();
  if (context.flagged_packets()) pdl_launch_dependents();
  if (warp_index(block) == warp_count(block) - 1) packer.publish(received);
  const int culprit = received ? packer.pack_rows(mover, piece) : -1;
  if (culprit >= 0) reject(culprit);
  if (culprit >= 0 || (!received && is_leader(block))) hold_stream(context);
}

}  // namespace shuttle::protocol::low_latency
