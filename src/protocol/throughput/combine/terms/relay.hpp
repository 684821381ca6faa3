// The role that sends this node's terms of the tokens that this rank relayed back over the network.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/combine/terms/collector.hpp"

namespace shuttle::protocol::throughput {

template <Warp W, Mover M, Variant V>
class TermRelay : public TermCollector<W, M, V> {
  using Base = TermCollector<W, M, V>;
  using Base::args_, Base::call_, Base::context_, Base::mover_, Base::term, Base::warp_;

 public:
  SHUTTLE_HD TermRelay(const TermRole<W, M, V>& role, int start)
      : Base(role), scheduler_(this->relay_scheduler(start)) {}

  SHUTTLE_HD Step step() {
    const Relayed relayed = this->template next_relayed<Side::kOut>(scheduler_);
    const int node = relayed.node;
    const int index = relayed.index;
    if (!relayed.any) return Step::finished();
    if (!relayed.ready) return Step::needs_credit_from(context_.rail_peer(node));
    warp_.sync();  // What the leader acquired now holds for the whole warp.

    const auto rdma_ring = this->template relayed_rdma_ring<Side::kOut>(node);
    const TermList list(rdma_ring.gather_list(index));
    const int first = list.first();
    const int count = list.count();
    if (!fits_chunk(first, count) || !take_list(node, list, count))
      return Step::rejects(context_.rail_peer(node));
    const int piece = index % args_.split.pieces;
    if (const auto obstacle = this->obstacle(node, count, piece)) return *obstacle;

    const auto to = [&](int i) { return this->in_chunk(rdma_ring, index, first + i); };
    mover_.copy(count, args_.split.bytes(piece), [&](int i) { return term(i).x; }, to);
    for (const int i : strided(warp_, count)) args_.factor(to(i)) = term(i).factor;
    const int topk = args_.topk;
    for (const int job : strided(warp_, piece == 0 ? count * topk : 0)) {
      args_.meta(to(job / topk)).weights[job % topk] =
          args_.meta(term(job / topk).slot).weights[job % topk];
    }
    this->release_terms(node, count, piece);
    put_if_full(rdma_ring, index);
    scheduler_.drop();
    return Step::moved();
  }

 private:
  using Relayed = Base::Relayed;

  [[nodiscard]] SHUTTLE_HD int chunk_terms() const {
    return args_.rdma_ring.chunk_slots * args_.terms.per_node;
  }
  [[nodiscard]] SHUTTLE_HD bool fits_chunk(int first, int count) const {
    return warp_.all(count > 0 && count <= args_.terms.per_node && first >= 0 &&
                     first <= chunk_terms() - count);
  }

  /// Lists the terms that the rail peer asks for, and returns whether they are all in range.
  SHUTTLE_HD bool take_list(int node, const TermList& list, int count) {
    bool valid = true;
    for (const int i : strided(warp_, count)) {
      const int local_rank = list.local_rank(i);
      const int index = list.index(i);
      valid &= local_rank >= 0 && local_rank < context_.local_ranks() && index >= 0 &&
               index < this->most_slots(node, local_rank);
      if (!valid) break;
      term(i).rank = static_cast<std::int16_t>(context_.local_peer(local_rank));
      term(i).index = index;
      term(i).slot = this->ring(node, i).slot(index);
    }
    return warp_.all(valid);
  }

  /// As the `NodeReducer`'s, but the put ends with the chunk's last term. `release_terms` has
  /// flushed the mover.
  SHUTTLE_HD void put_if_full(const RdmaRing<Side::kOut, V>& rdma_ring, int index) const {
    if (!this->completes(rdma_ring, index) || !inputs_held(warp_, call_)) return;
    const int chunk = rdma_ring.chunk_of(index);
    call_.send_each(warp_, 1, [&](int /*only*/) {
      // The warp that filled that slot has checked these numbers.
      const TermList last(
          rdma_ring.gather_list(rdma_ring.first_slot(chunk) + rdma_ring.slots_in(chunk) - 1));
      Put put = rdma_ring.chunk_put(chunk);
      put.bytes = (last.first() + last.count()) * args_.ring.slot_bytes;
      return put;
    });
  }

  RingScheduler<W> scheduler_;
};

}  // namespace shuttle::protocol::throughput
