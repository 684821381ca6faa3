// The role that works through this rank's own tokens. It reads each once, and writes it to its
// ranks in this node and to the link of each of its other nodes.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "protocol/throughput/dispatch/scatterer.hpp"

namespace shuttle::protocol {

template <Warp W, Mover M>
class Sender : public Scatterer<W, M> {
  using Base = Scatterer<W, M>;
  using Base::args_, Base::call_, Base::context_, Base::hop, Base::scratch_, Base::warp_;

 public:
  SHUTTLE_HD explicit Sender(const DispatchRole<W, M>& role) : Base(role) {}

  SHUTTLE_HD Step step() {
    const bool fresh = !claim_.held();
    if (fresh && !claim_.take(warp_, context_.state(), args_)) return Step::finished();
    if (context_.spans_nodes()) {
      if (fresh) hops_ = this->list_hops(claim_);
      const int peer = this->template awaited_rail_peer<Side::kOut>(hops_);
      if (peer >= 0) return Step::needs_credit_from(peer);
    }
    if (fresh || context_.spans_nodes()) {  // The forwarder uses the same lists.
      read_choices();
      const int lacking = this->list_stops(context_.node(), claim_.piece(), [&](int place) {
        return position_at(context_.neighbour(place));
      });
      if (lacking >= 0) return Step::rejects(lacking);
    }
    const int peer = this->awaited_neighbour(context_.node());
    if (peer >= 0) return Step::needs_credit_from(peer);

    this->scatter(cargo(), hops(), [&](int i) { return slot(i); }, [&] { write_waybills(); });
    if (hops() > 0) ship_full_chunks();
    claim_.drop();
    return Step::moved();
  }

 private:
  [[nodiscard]] SHUTTLE_HD int hops() const { return context_.spans_nodes() ? hops_ : 0; }
  [[nodiscard]] SHUTTLE_HD Link<Side::kOut> link(int i) const {
    return this->template own_link<Side::kOut>(hop(i).node);
  }
  [[nodiscard]] SHUTTLE_HD std::byte* slot(int i) const { return link(i).slot(hop(i).index); }
  [[nodiscard]] SHUTTLE_HD int position_at(int rank) const {
    return args_.routes.by_rank.position(claim_.token(), rank);
  }

  [[nodiscard]] SHUTTLE_HD Cargo cargo() const {
    return {context_.node(), claim_.token(), claim_.piece(),
            args_.x + args_.cut.offset(claim_.token(), claim_.piece()),
            args_.scales.from(claim_.token(), args_.scale_cut.offset(0, claim_.piece()))};
  }

  SHUTTLE_HD void read_choices() {
    warp_.sync();  // Nobody still reads the last token's.
    for (const int slot : share(warp_, args_.record.topk)) {
      scratch_.choices[slot] = args_.routes.expert_major ? choose_row(slot) : choose_expert(slot);
    }
  }

  [[nodiscard]] SHUTTLE_HD Choice choose_expert(int slot) const {
    const Placement& placement = args_.routes.placement;
    const int entry = claim_.token() * args_.record.topk + slot;
    const std::uint32_t weight = args_.weights == nullptr ? 0 : args_.weights[entry];
    const std::int64_t id = args_.ids[entry];
    if (!placement.holds(id)) return {-1, -1, 0};  // An earlier stage has refused all but -1.
    const int owner = placement.owner(static_cast<int>(id));
    return {owner, static_cast<int>(id) - placement.first(owner), weight};
  }

  /// Slots that repeat an expert share one row, whose weight is the sum of theirs.
  [[nodiscard]] SHUTTLE_HD Choice choose_row(int slot) const {
    const Routes& routes = args_.routes;
    const int first = claim_.token() * routes.topk;
    const int expert = routes.ids[first + slot];
    if (expert == kNoExpert) return {-1, -1, 0};
    float weight = 0;
    bool repeats = false;
    for (int other = 0; other < routes.topk; ++other) {
      if (routes.ids[first + other] != expert) continue;
      repeats |= other < slot;
      if (args_.weights != nullptr) weight += std::bit_cast<float>(args_.weights[first + other]);
    }
    const int row = routes.first_rows[expert] + routes.by_expert.position(claim_.token(), expert);
    return {routes.placement.owner(expert), repeats ? flipped(row) : row,
            std::bit_cast<std::uint32_t>(weight)};
  }

  SHUTTLE_HD void write_waybills() const {
    for (const int i : below(hops())) {
      const Waybill waybill = args_.waybill(slot(i));
      if (leads(warp_)) waybill.token() = claim_.token();
      for (const int k : share(warp_, args_.record.topk)) waybill.choice(k) = scratch_.choices[k];
      for (const int place : share(warp_, context_.neighbours())) {
        waybill.position(place) = position_at(context_.rank_at(hop(i).node, place));
      }
    }
  }

  /// The send coordinator's part falls to whichever warp fills a chunk's last slot.
  SHUTTLE_HD void ship_full_chunks() {
    const int full = this->template complete_hops<Side::kOut>(hops_);
    call_.send_each(warp_, full,
                    [&](int i) { return link(i).shipment(link(i).chunk_of(hop(i).index)); });
  }

  TokenClaim claim_;
  int hops_ = 0;
};

}  // namespace shuttle::protocol
