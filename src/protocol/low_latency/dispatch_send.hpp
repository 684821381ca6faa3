// A dispatch's send. Each warp reads a piece of a token once, quantises it, and writes it to the
// token's slot on each of its ranks, while the clerk lists the rows for their receivers.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/low_latency/index_builder.hpp"
#include "protocol/low_latency/mover.hpp"
#include "protocol/low_latency/send.hpp"

namespace shuttle::protocol::low_latency {

/// Where one warp writes the token in hand.
struct Destinations {
  static constexpr int kFar = kMaySpanNodes ? kMaxTopK : 1;

  std::array<std::byte*, kMaxTopK> slots;
  std::array<std::int16_t, kFar> landers;      // By top-k slot; -1 for none.
  std::array<std::int16_t, kFar> far_landers;  // Those in other nodes, once each.
};

struct DispatchSendScratch {
  ListingScratch listing;
  std::array<Destinations, kMaxWarps> destinations;
  Traffic traffic;
};

/// One warp's pieces of tokens.
template <Warp W, Mover M>
class TokenSender {
 public:
  /// It touches no memory. This is warp `place` of `warps`.
  SHUTTLE_HD TokenSender(const W& warp, int place, int warps, M& mover, const Context& context,
                         const DispatchArgs& args, Destinations& to)
      : warp_(warp),
        mover_(mover),
        context_(context),
        args_(args),
        to_(to),
        deal_(
            context.spans_nodes() ? args.token_pieces[kMaxSteps - 1] : shortest_pieces(args, warps),
            place, warps, context.spans_nodes()) {}

  /// Returns whether it was allowed to send them all.
  SHUTTLE_HD bool run() {
    const bool quantised = args_.quantization != Quantization::kNone;
    Progress progress;
    for (Ranks ranks{}; deal_.row() < args_.routes.tokens; deal_.advance()) {
      // Nothing here needs an earlier load, so that all take one trip to memory.
      const Ids ids = load_ids();
      mover_.fetch(args_.x + std::int64_t{deal_.row()} * args_.row_bytes + deal_.offset(),
                   deal_.bytes(), quantised);
      const Send send(context_, Operation::kLowLatencyDispatch, args_.ticket);

      if (!context_.spans_nodes()) {
        ranks = list_slots(send.call(), ids);
      } else if (deal_.offset() == 0) {
        ranks = list_landers(send.call(), ids);
      }
      if (!warp_.all(send.allowed())) return false;
      const auto slot = [&](int i) { return to_.slots[i]; };
      int bytes = deal_.bytes();
      if (quantised) {
        const int channel = deal_.offset() / 2;
        mover_.scatter_fp8(ranks.slots, slot, args_.tiling, channel,
                           args_.data_bytes + channel / kGroupChannels * 4,
                           args_.quantization != Quantization::kPlain);
        bytes = bytes / 2 + bytes / 2 / kGroupChannels * 4;
      } else {
        mover_.scatter(ranks.slots, slot, args_.tiling(deal_.offset()));
      }
      traffic_ += static_cast<std::uint64_t>(ranks.remote) * bytes;
      if (context_.spans_nodes() && ranks.far > 0 && deal_.ends_row())
        ship_token(send.call(), ranks.far);
      progress.note_on_cpu(send.call());
    }
    return true;
  }

  [[nodiscard]] SHUTTLE_HD std::uint64_t traffic() const { return traffic_; }

 private:
  static constexpr int kMaskRanks = 32;
  using Ids = std::array<std::int64_t, kMaxTopK / W::size()>;  // This member's share.

  struct Ranks {
    int slots;
    int remote;  // Of those, the ones on other ranks.
    int far;     // Landers in other nodes. They share one slot, in the outbox.
  };

  /// The shortest that give no warp a second one.
  SHUTTLE_HD static const Pieces& shortest_pieces(const DispatchArgs& args, int warps) {
    int i = 0;
    while (i + 1 < kMaxSteps && args.routes.tokens * args.token_pieces[i].count > warps) ++i;
    return args.token_pieces[i];
  }

  [[nodiscard]] SHUTTLE_HD Ids load_ids() const {
    const int topk = args_.routes.topk;
    Ids ids;
    for (int i = 0; i < static_cast<int>(ids.size()); ++i) {
      const int k = i * W::size() + warp_.member();
      ids[i] = k < topk ? args_.ids[deal_.row() * topk + k] : kNoExpert;
    }
    return ids;
  }

  /// Lists the token's slot on each of its ranks, in staggered order. The clerk reports a bad id.
  SHUTTLE_HD Ranks list_slots(const Call& call, const Ids& ids) {
    const Placement& placement = args_.routes.placement;
    const int last = context_.ranks - 1;  // The step of this rank itself.
    const std::int64_t offset = args_.area.slot(context_.rank, deal_.row());
    Ranks found{};
    warp_.sync();  // Nobody still reads the last token's.
    for (int first = 0; first <= last; first += kMaskRanks) {
      keep_rolled(first);
      std::uint32_t steps = 0;
      for (const std::int64_t id : ids) {
        if (!placement.holds(id)) continue;
        const int owner = placement.owner(static_cast<int>(id));
        const int step = around(owner + last - context_.rank, context_.ranks) - first;
        if (step >= 0 && step < kMaskRanks && call.reaches(owner)) steps |= 1U << step;
      }
      steps = warp_.unite(steps);
      for (int bit = warp_.member(); bit < kMaskRanks; bit += W::size()) {
        if ((steps >> bit & 1U) == 0) continue;
        to_.slots[found.slots + count_bits_below(steps, bit)] =
            context_.area(context_.staggered(first + bit), call.epoch()) + offset;
      }
      found.remote =
          found.slots + (last - first < kMaskRanks ? count_bits_below(steps, last - first) : 0);
      found.slots += count_bits(steps);
    }
    return found;
  }

  /// The same across nodes. On rails a token goes to each node once.
  SHUTTLE_HD Ranks list_landers(const Call& call, const Ids& ids) {
    const Placement& placement = args_.routes.placement;
    warp_.sync();  // Nobody still reads the last token's.
    for (int i = 0; i < static_cast<int>(ids.size()); ++i) {
      const int owner = placement.holds(ids[i]) ? placement.owner(static_cast<int>(ids[i])) : -1;
      const int lander = owner >= 0 && call.reaches(owner) ? context_.lander_for(owner) : -1;
      to_.landers[i * W::size() + warp_.member()] = static_cast<std::int16_t>(lander);
    }
    const auto introduces = [&](int k, bool near) {
      const int lander = to_.landers[k];
      bool first = lander >= 0 && context_.is_neighbour(lander) == near;
      for (const int earlier : below(k)) first &= to_.landers[earlier] != lander;
      return first;
    };
    const int topk = args_.routes.topk;
    bool own = false;
    const int near = compact(
        warp_, topk, [&](int k) { return introduces(k, true); },
        [&](int i, int k) {
          own |= to_.landers[k] == context_.rank;
          to_.slots[i] = context_.area(context_.place_of(to_.landers[k]), call.epoch()) +
                         args_.area.slot(context_.rank, deal_.row());
        });
    const int far = compact(
        warp_, topk, [&](int k) { return introduces(k, false); },
        [&](int i, int k) {
          to_.far_landers[i] = to_.landers[k];
          if (i == 0) to_.slots[near] = outbox(call) + args_.area.outbox_slot(deal_.row());
        });
    return {near + lesser(far, 1), near - (warp_.all(!own) ? 0 : 1), far};
  }

  SHUTTLE_HD void ship_token(const Call& call, int landers) const {
    const DispatchArea& area = args_.area;
    const std::int64_t from = area.outbox_slot(deal_.row());
    if (context_.eager()) seal(warp_, call, outbox(call) + from, area.slot_bytes());
    // With its padding, so that a proxy can join the writes of consecutive tokens.
    ship(warp_, call, landers, [&](int i) -> Parcel {
      return {to_.far_landers[i], area.slot_bytes(), from, area.slot(context_.rank, deal_.row())};
    });
  }

  W warp_;
  M& mover_;
  const Context& context_;
  const DispatchArgs& args_;
  Destinations& to_;
  Deal deal_;
  std::uint64_t traffic_ = 0;  // Bytes sent to other ranks.
};

template <Block B, Mover M>
SHUTTLE_HD void run_dispatch_send(const B& block, M& mover, const Context& context,
                                  const DispatchArgs& args, DispatchSendScratch& scratch) {
  // Listing takes as long as sending a piece, so the clerk sends none unless blocks are few.
  constexpr int kFewBlocks = 3;
  const int senders = block.count() <= kFewBlocks ? block.count() : block.count() - 1;
  const int warp = warp_in_block(block);
  TokenSender sender(block.warp(), warp * senders + block.index(), senders * warps_in_block(block),
                     mover, context, args, scratch.destinations[warp]);

  bool complete = true;
  if (is_clerk(block)) {
    Listing listing(block, context, args, scratch.listing);
    await_previous_kernel();
    admit_next_kernel();
    if (leads(block)) args.routes.summary->id = 0;
    complete = listing.run();
  } else {
    await_previous_kernel();
    admit_next_kernel();
  }
  if (complete && block.index() < senders) complete = sender.run();
  end_send(block, Call(context, Operation::kLowLatencyDispatch), args, complete, sender.traffic(),
           scratch.traffic);
}

}  // namespace shuttle::protocol::low_latency
