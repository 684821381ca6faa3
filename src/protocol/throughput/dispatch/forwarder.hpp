// The role that takes the tokens which land on this rank's links to their ranks in this node.
#pragma once

#include <cstddef>

#include "protocol/throughput/dispatch/scatterer.hpp"

namespace shuttle::protocol {

template <Warp W, Mover M>
class Forwarder : public Scatterer<W, M> {
  using Base = Scatterer<W, M>;
  using Base::args_, Base::call_, Base::context_, Base::scratch_, Base::warp_;

 public:
  SHUTTLE_HD Forwarder(const DispatchRole<W, M>& role, int start)
      : Base(role), rota_(this->relay_rota(start)) {}

  SHUTTLE_HD Step step() {
    const auto [node, index, any, ready] = this->template next_relayed<Side::kIn>(rota_);
    if (!any) return Step::finished();
    if (!ready) return Step::needs_rows_from(context_.rail_peer(node));

    const auto link = this->template relayed_link<Side::kIn>(node);
    std::byte* slot = link.slot(index);
    const Waybill waybill = args_.waybill(slot);
    const int piece = index % args_.cut.pieces;
    const int token = waybill.token();
    for (const int k : share(warp_, args_.record.topk)) scratch_.choices[k] = waybill.choice(k);
    const auto position_at = [&](int place) { return waybill.position(place); };
    if (!this->positions_in_range(node, position_at) ||
        this->list_stops(node, piece, position_at) >= 0) {
      return Step::rejects(context_.rail_peer(node));
    }
    const int peer = this->awaited_neighbour(node);
    if (peer >= 0) return Step::needs_credit_from(peer);

    const int unit = widest_unit(args_.scale_cut.row_bytes);
    const Cargo cargo{node, token, piece, slot, {slot + args_.scales_in_slot(), 0, unit, unit}};
    this->scatter(cargo, 0, [&](int /*none*/) { return slot; }, [] {});
    return_credit(link, index);
    rota_.drop();
    return Step::moved();
  }

 private:
  /// The credit coordinator's part falls to whichever warp reads a chunk's last slot. A mover has
  /// read a piece once it has scattered it, so this need not wait for the stores.
  SHUTTLE_HD void return_credit(const Link<Side::kIn>& link, int index) const {
    if (!this->completes(link, index) || link.slots_in(link.next_lap(index)) == 0) return;
    if (leads(warp_)) call_.send(link.credit(link.next_lap(index)));
  }

  Rota<W> rota_;
};

}  // namespace shuttle::protocol
