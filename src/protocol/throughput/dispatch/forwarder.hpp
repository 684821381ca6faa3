// The role that takes the tokens which land in this rank's RDMA rings to their ranks in this node.
#pragma once

#include <cstddef>

#include "protocol/throughput/dispatch/scatterer.hpp"

namespace shuttle::protocol::throughput {

template <Warp W, Mover M, Variant V>
class Forwarder : public Scatterer<W, M, V> {
  using Base = Scatterer<W, M, V>;
  using Base::args_, Base::call_, Base::context_, Base::mover_, Base::warp_;

 public:
  SHUTTLE_HD Forwarder(const DispatchRole<W, M, V>& role, int start)
      : Base(role), scheduler_(this->relay_scheduler(start, args_.batches_per_claim())) {}

  SHUTTLE_HD Step step() {
    const auto [node, index, any, ready] = this->template next_relayed<Side::kIn>(scheduler_);
    if (!any) return Step::finished();
    if (!ready) return Step::needs_rows_from(context_.rail_peer(node));

    const int send_index = this->has_pullers(node) ? index : -1;
    const int peer = this->awaited_puller(node, send_index, 1);
    if (peer >= 0) return Step::needs_credit_from(peer);

    warp_.sync();  // What the leader acquired now holds for the whole warp.
    mover_.acquire();
    const auto rdma_ring = this->template relayed_rdma_ring<Side::kIn>(node);
    std::byte* slot = rdma_ring.slot(index);
    const TokenMeta meta = args_.meta(slot);
    const auto position_at = [&](int local_rank) { return meta.position(local_rank); };
    if (!this->positions_in_range(node, position_at))
      return Step::rejects(context_.rail_peer(node));

    const auto scales = ScaleSource::packed(slot + args_.scales_in_slot(), args_.scale_split);
    if (!this->scatter(
            {node, meta.token(), 1, index % args_.split.pieces, send_index, slot, scales},
            [&](int /*only*/, int local_rank) { return position_at(local_rank); },
            [&](int /*only*/, int k) { return meta.topk_entry(k); }, 0,
            [&](int /*none*/) { return slot; }))
      return Step::rejects(context_.rail_peer(node));
    if (send_index >= 0) this->publish(node, send_index, 1);
    return_credit(rdma_ring, index);
    scheduler_.drop();
    return Step::moved();
  }

 private:
  /// Whichever warp reads a chunk's last slot returns its credit; there is no coordinator warp. A
  /// mover has read a piece once it has scattered it, so this need not wait for the stores.
  SHUTTLE_HD void return_credit(const RdmaRing<Side::kIn, V>& rdma_ring, int index) const {
    if (!this->completes(rdma_ring, index) || rdma_ring.slots_in(rdma_ring.next_lap(index)) == 0)
      return;
    if (is_leader(warp_)) call_.send(rdma_ring.credit(rdma_ring.next_lap(index)));
  }

  RingScheduler<W> scheduler_;
};

}  // namespace shuttle::protocol::throughput
