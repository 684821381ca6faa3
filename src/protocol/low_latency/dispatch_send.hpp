// A low-latency dispatch's send. Each warp reads a piece of a token once, encodes it, and writes
// it to the token's slot on each of its ranks. Meanwhile the index block lists the rows for their
// receivers.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/low_latency/index_builder.hpp"
#include "protocol/low_latency/mover.hpp"
#include "protocol/low_latency/send.hpp"

namespace shuttle::protocol::low_latency {

/// Where one warp writes its current token.
template <Variant V>
struct Destinations {
  static constexpr int kFar = V::kMaySpanNodes ? kMaxTopK : 1;

  std::array<std::byte*, kMaxTopK> slots;
  std::array<std::int16_t, kFar> first_hops;      // By top-k slot; -1 for none.
  std::array<std::int16_t, kFar> far_first_hops;  // Those in other nodes, once each.
};

template <Variant V>
struct DispatchSendScratch {
  IndexBuilderScratch<V> index_builder;
  std::array<Destinations<V>, kMaxWarps> destinations;
  Traffic traffic;
};

/// Sends one warp's pieces of tokens.
template <Warp W, Mover M, Variant V>
class TokenSender {
 public:
  /// It touches no memory, so it may run before `pdl_wait`. This is warp `index` of `warps`.
  SHUTTLE_HD TokenSender(const W& warp, int index, int warps, M& mover, const Context<V>& context,
                         const DispatchArgs& args, Destinations<V>& to)
      : warp_(warp),
        mover_(mover),
        context_(context),
        args_(args),
        to_(to),
        piece_(
            context.spans_nodes() ? args.token_splits[kMaxSteps - 1] : shortest_split(args, warps),
            index, warps, context.spans_nodes()) {}

  /// Returns whether it was allowed to send them all.
  SHUTTLE_HD bool run() {
    Progress progress;
    for (Ranks ranks{}; piece_.row() < args_.routes.tokens; piece_.advance()) {
      // No load here depends on another, so together they take one round trip to memory.
      const Ids ids = load_ids();
      mover_.fetch(args_.x + std::int64_t{piece_.row()} * args_.row_bytes + piece_.offset(),
                   piece_.bytes(), format() != Quantization::kNone);
      const float global_scale =
          format() == Quantization::kNone ? 0 : args_.encoding.load_global_scale();
      const Send send(context_, Operation::kLowLatencyDispatch, args_.pending_slot);

      if (!context_.spans_nodes()) {
        ranks = list_slots(send.call(), ids);
      } else if (piece_.offset() == 0) {
        ranks = list_first_hops(send.call(), ids);
      }
      if (!warp_.all(send.allowed())) return false;
      int bytes = write_piece(ranks.slots, global_scale);
      if (args_.first_given < args_.extra_words && piece_.ends_row())
        bytes += write_given_scales(ranks.slots);
      traffic_ += static_cast<std::uint64_t>(ranks.remote) * bytes;
      if (context_.spans_nodes() && ranks.far > 0 && piece_.ends_row())
        put_token(send.call(), ranks.far);
      progress.note_on_cpu(send.call());
    }
    return true;
  }

  [[nodiscard]] SHUTTLE_HD std::uint64_t traffic() const { return traffic_; }

 private:
  static constexpr int kMaskRanks = 32;
  using Ids = std::array<std::int64_t, kMaxTopK / W::size()>;  // This thread's part of a token's.

  struct Ranks {
    int slots;
    int remote;  // Of those, the ones on other ranks.
    int far;     // First hops in other nodes. They share one slot, in the send buffer.
  };

  [[nodiscard]] SHUTTLE_HD Quantization format() const { return V::format(args_.encoding.format); }

  /// These two write to the first `slots` that are listed, and return the bytes that each got.
  [[nodiscard]] SHUTTLE_HD int write_piece(int slots, float global_scale) const {
    const auto slot = [&](int i) { return to_.slots[i]; };
    const PacketLayout packet_layout = args_.packet_layout.in<V>();
    int bytes = piece_.bytes();
    if (format() == Quantization::kNone)
      mover_.scatter(slots, slot, packet_layout(piece_.offset()));
    with_codec(format(), [&]<typename C>(C /*codec*/) {
      bytes = scatter_encoded<C>(mover_, *piece_, args_.data_bytes, packet_layout, slots, slot,
                                 global_scale);
    });
    return bytes;
  }

  [[nodiscard]] SHUTTLE_HD int write_given_scales(int slots) const {
    const std::int64_t token = piece_.row();
    const int words = args_.extra_words - args_.first_given;
    pipeline(
        warp_, words,
        [&](int i) {
          const int word = args_.first_given + i;
          return word < args_.scale_words ? args_.scales[token * args_.scale_words + word]
                                          : args_.token_scales[token];
        },
        [&](int i, std::uint32_t value) {
          const int byte = args_.data_bytes + (args_.first_given + i) * kScaleWordBytes;
          for (const int k : range(slots))
            store_whole(to_.slots[k] + args_.packet_layout.in<V>()(byte), value);
        });
    return words * kScaleWordBytes;
  }

  /// The split with the shortest pieces that gives no warp a second piece.
  SHUTTLE_HD static const RowSplit& shortest_split(const DispatchArgs& args, int warps) {
    int i = 0;
    while (i + 1 < kMaxSteps && args.routes.tokens * args.token_splits[i].count > warps) ++i;
    return args.token_splits[i];
  }

  [[nodiscard]] SHUTTLE_HD Ids load_ids() const {
    const int topk = args_.routes.topk;
    Ids ids;
    for (int i = 0; i < static_cast<int>(ids.size()); ++i) {
      const int k = i * W::size() + warp_.thread_rank();
      ids[i] = k < topk ? args_.ids[piece_.row() * topk + k] : kNoExpert;
    }
    return ids;
  }

  /// Lists the token's slot on each of its ranks, in staggered order. A bad id is skipped here, and
  /// reported by the index block.
  SHUTTLE_HD Ranks list_slots(const Call<V>& call, const Ids& ids) {
    const Placement& placement = args_.routes.placement;
    const int last = context_.ranks - 1;  // The step of this rank itself.
    const std::int64_t offset = args_.staging.slot(context_.rank, piece_.row());
    Ranks found{};
    warp_.sync();  // Nobody still reads the last token's.
    for (int first = 0; first <= last; first += kMaskRanks) {
      keep_rolled(first);
      std::uint32_t steps = 0;
      for (const std::int64_t id : ids) {
        if (!placement.holds(id)) continue;
        const int owner = placement.owner(static_cast<int>(id));
        const int step = wrap(owner + last - context_.rank, context_.ranks) - first;
        if (step >= 0 && step < kMaskRanks && call.reaches(owner)) steps |= 1U << step;
      }
      steps = warp_.reduce_or(steps);
      for (int bit = warp_.thread_rank(); bit < kMaskRanks; bit += W::size()) {
        if ((steps >> bit & 1U) == 0) continue;
        to_.slots[found.slots + popcount_below(steps, bit)] =
            context_.staging_buffer(context_.staggered(first + bit), call.epoch()) + offset;
      }
      found.remote =
          found.slots + (last - first < kMaskRanks ? popcount_below(steps, last - first) : 0);
      found.slots += popcount(steps);
    }
    return found;
  }

  /// The same across nodes. On rails a token goes to each node once.
  SHUTTLE_HD Ranks list_first_hops(const Call<V>& call, const Ids& ids) {
    const Placement& placement = args_.routes.placement;
    warp_.sync();  // Nobody still reads the last token's.
    for (int i = 0; i < static_cast<int>(ids.size()); ++i) {
      const int owner = placement.holds(ids[i]) ? placement.owner(static_cast<int>(ids[i])) : -1;
      const int first_hop = owner >= 0 && call.reaches(owner) ? context_.first_hop(owner) : -1;
      to_.first_hops[i * W::size() + warp_.thread_rank()] = static_cast<std::int16_t>(first_hop);
    }
    const auto introduces = [&](int k, bool near) {
      const int first_hop = to_.first_hops[k];
      bool first = first_hop >= 0 && context_.same_node(first_hop) == near;
      for (const int earlier : range(k)) first &= to_.first_hops[earlier] != first_hop;
      return first;
    };
    const int topk = args_.routes.topk;
    bool own = false;
    const int near = compact(
        warp_, topk, [&](int k) { return introduces(k, true); },
        [&](int i, int k) {
          own |= to_.first_hops[k] == context_.rank;
          to_.slots[i] =
              context_.staging_buffer(context_.local_rank_of(to_.first_hops[k]), call.epoch()) +
              args_.staging.slot(context_.rank, piece_.row());
        });
    const int far = compact(
        warp_, topk, [&](int k) { return introduces(k, false); },
        [&](int i, int k) {
          to_.far_first_hops[i] = to_.first_hops[k];
          if (i == 0)
            to_.slots[near] = send_buffer(call) + args_.staging.send_buffer_slot(piece_.row());
        });
    return {near + min(far, 1), near - (warp_.all(!own) ? 0 : 1), far};
  }

  SHUTTLE_HD void put_token(const Call<V>& call, int first_hops) const {
    const DispatchStaging& staging = args_.staging;
    const std::int64_t from = staging.send_buffer_slot(piece_.row());
    if (context_.flagged_packets())
      write_flags(warp_, call, send_buffer(call) + from, staging.slot_bytes());
    // The put includes the slot's padding, so that a proxy can merge those of consecutive tokens.
    put_rows(warp_, call, first_hops, [&](int i) -> RowPut {
      return {to_.far_first_hops[i], staging.slot_bytes(), from,
              staging.slot(context_.rank, piece_.row())};
    });
  }

  W warp_;
  M& mover_;
  const Context<V>& context_;
  const DispatchArgs& args_;
  Destinations<V>& to_;
  PieceIterator piece_;
  std::uint64_t traffic_ = 0;  // Bytes sent to other ranks.
};

template <Block B, Mover M, Variant V>
SHUTTLE_HD void run_dispatch_send(const B& block, M& mover, const Context<V>& context,
                                  const DispatchArgs& args, DispatchSendScratch<V>& scratch) {
  // Building the index takes as long as sending a piece, so the index block sends no pieces unless
  // there are few blocks.
  constexpr int kFewBlocks = 3;
  const int senders = block.count() <= kFewBlocks ? block.count() : block.count() - 1;
  const int warp = warp_in_block(block);
  TokenSender sender(block.warp(), warp * senders + block.index(), senders * warps_in_block(block),
                     mover, context, args, scratch.destinations[warp]);

  bool complete = true;
  if (is_index_block(block)) {
    IndexBuilder index_builder(block, context, args, scratch.index_builder);
    pdl_wait();
    pdl_launch_dependents();
    if (is_leader(block)) args.routes.summary->id = 0;
    complete = index_builder.run();
  } else {
    pdl_wait();
    pdl_launch_dependents();
  }
  if (complete && block.index() < senders) complete = sender.run();
  end_send(block, Call(context, Operation::kLowLatencyDispatch), args, complete, sender.traffic(),
           scratch.traffic);
}

}  // namespace shuttle::protocol::low_latency
