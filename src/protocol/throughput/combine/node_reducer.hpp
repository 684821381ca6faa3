// The role that adds this node's rows of the tokens that this rank relayed, so that one sum for
// each goes back over the network.
#pragma once

#include <cstddef>

#include "protocol/throughput/combine/collector.hpp"

namespace shuttle::protocol {

template <Warp W, Mover M>
class Gatherer : public Collector<W, M> {
  using Base = Collector<W, M>;
  using Base::args_, Base::call_, Base::context_, Base::mover_, Base::warp_;

 public:
  SHUTTLE_HD Gatherer(const CombineRole<W, M>& role, int start)
      : Base(role), rota_(this->relay_rota(start)) {}

  SHUTTLE_HD Step step() {
    const auto [node, index, any, ready] = this->template next_relayed<Side::kOut>(rota_);
    if (!any) return Step::finished();
    if (!ready) return Step::needs_credit_from(context_.rail_peer(node));

    const auto link = this->template relayed_link<Side::kOut>(node);
    const int piece = index % args_.cut.pieces;
    const std::int32_t* order = link.order(index);
    const auto pick_at = [&](int place) { return Pick(order[place]); };
    if (!this->positions_in_range(node, [&](int place) { return pick_at(place).position(); }))
      return Step::rejects(context_.rail_peer(node));
    this->list_parts(node, piece, pick_at);
    if (const auto obstacle = this->obstacle(piece)) return *obstacle;

    std::byte* slot = link.slot(index);
    this->add_parts(piece, slot);
    for (const int k : share(warp_, piece == 0 ? args_.topk : 0)) {
      args_.note(slot).weights[k] = this->total_weight(k);
    }
    this->release_parts();
    ship_if_full(link, index);
    rota_.drop();
    return Step::moved();
  }

 private:
  /// The send coordinator's part falls to whichever warp fills a chunk's last slot. An alarm could
  /// reach the origin after the chunk, so sums of inputs that were given up must not leave at all.
  SHUTTLE_HD void ship_if_full(const Link<Side::kOut>& link, int index) const {
    if (!SHUTTLE_FAULT(chunk_sent_before_its_sums)) mover_.flush();
    if (!this->completes(link, index) || !inputs_held(warp_, call_)) return;
    call_.send_each(warp_, 1, [&](int /*only*/) { return link.shipment(link.chunk_of(index)); });
  }

  Rota<W> rota_;
};

}  // namespace shuttle::protocol
