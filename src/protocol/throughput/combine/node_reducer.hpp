// The role that adds this node's rows of the tokens that this rank relayed, so that one sum for
// each goes back over the network.
#pragma once

#include <cstddef>

#include "protocol/throughput/combine/collector.hpp"

namespace shuttle::protocol::throughput {

template <Warp W, Mover M, Variant V>
class NodeReducer : public Collector<W, M, V> {
  using Base = Collector<W, M, V>;
  using Base::args_, Base::call_, Base::context_, Base::mover_, Base::warp_;

 public:
  SHUTTLE_HD NodeReducer(const CombineRole<W, M, V>& role, int start)
      : Base(role), scheduler_(this->relay_scheduler(start)) {}

  SHUTTLE_HD Step step() {
    const auto [node, index, any, ready] = this->template next_relayed<Side::kOut>(scheduler_);
    if (!any) return Step::finished();
    if (!ready) return Step::needs_credit_from(context_.rail_peer(node));

    const auto rdma_ring = this->template relayed_rdma_ring<Side::kOut>(node);
    const int piece = index % args_.split.pieces;
    const std::int32_t* gather_list = rdma_ring.gather_list(index);
    const auto entry_at = [&](int local_rank) { return GatherEntry(gather_list[local_rank]); };
    if (!this->positions_in_range(node,
                                  [&](int local_rank) { return entry_at(local_rank).position(); }))
      return Step::rejects(context_.rail_peer(node));
    this->list_parts(node, piece, entry_at);
    if (const auto obstacle = this->obstacle(piece)) return *obstacle;

    std::byte* slot = rdma_ring.slot(index);
    this->add_parts(piece, slot);
    for (const int k : strided(warp_, piece == 0 ? args_.topk : 0)) {
      args_.meta(slot).weights[k] = this->total_weight(k);
    }
    this->release_parts();
    put_if_full(rdma_ring, index);
    scheduler_.drop();
    return Step::moved();
  }

 private:
  /// Whichever warp fills a chunk's last slot sends the chunk; there is no coordinator warp. An
  /// abort message could reach the origin after the chunk, so sums of inputs that a peer has given
  /// up must not be sent at all.
  SHUTTLE_HD void put_if_full(const RdmaRing<Side::kOut, V>& rdma_ring, int index) const {
    if (!SHUTTLE_FAULT(chunk_sent_before_its_sums)) mover_.flush();
    if (!this->completes(rdma_ring, index) || !inputs_held(warp_, call_)) return;
    call_.send_each(warp_, 1,
                    [&](int /*only*/) { return rdma_ring.chunk_put(rdma_ring.chunk_of(index)); });
  }

  RingScheduler<W> scheduler_;
};

}  // namespace shuttle::protocol::throughput
