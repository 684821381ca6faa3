// The role that works through this rank's own tokens. It adds their rows from this node and, across
// nodes, the sums that it has requested from the others.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/combine/collector.hpp"

namespace shuttle::protocol::throughput {

template <Warp W, Mover M, Variant V>
class Reducer : public Collector<W, M, V> {
  using Base = Collector<W, M, V>;
  using Base::args_, Base::call_, Base::context_, Base::hop, Base::mover_, Base::parts, Base::row,
      Base::warp_;

 public:
  SHUTTLE_HD explicit Reducer(const CombineRole<W, M, V>& role) : Base(role) {}

  SHUTTLE_HD Step step() {
    const bool fresh = claim_.held() == 0;
    if (fresh && !claim_.take(warp_, context_.state(), args_)) return Step::finished();
    if (context_.spans_nodes()) {
      if (fresh) list_nodes();
      const int peer = this->template awaited_rail_peer<Side::kIn>(hops_);
      if (peer >= 0) return Step::needs_rows_from(peer);
    }
    if (fresh || context_.spans_nodes()) {  // The NodeReducer overwrites the same list.
      this->list_parts(context_.node(), claim_.piece(), [&](int local_rank) {
        return gather_entry(claim_.token(), context_.local_peer(local_rank));
      });
    }
    if (const auto obstacle = this->obstacle(claim_.piece())) return *obstacle;

    if (context_.spans_nodes()) {
      add_nodes();
    } else {
      this->add_parts(claim_.piece(), args_.x_out + offset(), args_.biases, offset());
      add_weights([&](int slot) { return this->total_weight(slot); });
    }
    this->release_parts();
    if (context_.spans_nodes()) request_next_laps();
    claim_.drop(args_);
    return Step::moved();
  }

  /// Returns the chunk's credit, with the rows that it is to sum.
  SHUTTLE_HD void request_chunk(int node, int chunk) const {
    const Routes& routes = args_.routes;
    const RdmaRing<Side::kIn, V> rdma_ring = rdma_ring_from(node);
    if (rdma_ring.slots_in(chunk) == 0) return;
    for (const int job : strided(warp_, rdma_ring.slots_in(chunk) * context_.local_ranks())) {
      const int slot = job / context_.by_node_size;
      const int local_rank = job - slot * context_.local_ranks();
      const int index = rdma_ring.first_slot(chunk) + slot;
      const int token = routes.by_rank.token_at(index / args_.split.pieces,
                                                routes.node_target(node), routes.tiles());
      rdma_ring.gather_list(index)[local_rank] =
          gather_entry(token, context_.rank_at(node, local_rank)).word();
    }
    call_.send_each(warp_, 1, [&](int /*only*/) { return rdma_ring.credit(chunk); });
  }

 private:
  [[nodiscard]] SHUTTLE_HD RdmaRing<Side::kIn, V> rdma_ring_from(int node) const {
    return this->template own_rdma_ring<Side::kIn>(node);
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t offset() const {
    return args_.split.offset(claim_.token(), claim_.piece());
  }

  [[nodiscard]] SHUTTLE_HD GatherEntry gather_entry(int token, int rank) const {
    return {args_.routes.by_rank.position(token, rank), args_.sum_order(token, rank, 1)};
  }
  [[nodiscard]] SHUTTLE_HD int sum_order_of(int node) const {
    return args_.sum_order(claim_.token(), context_.rank_at(node, 0), context_.local_ranks());
  }

  /// The other nodes that have a part, in the order of the sum.
  SHUTTLE_HD void list_nodes() {
    hops_ = this->list_hops(claim_);
    if (args_.order_slots == 0) return;
    for (const int i : strided(warp_, hops_)) {
      hop(i).sum_order = static_cast<std::int16_t>(sum_order_of(hop(i).node));
    }
    warp_.sync();
    sort_by_sum_order(warp_, &hop(0), hops_);
  }

  /// How many of those come before this node.
  [[nodiscard]] SHUTTLE_HD int own_term() const {
    const int sum_order = sum_order_of(context_.node());
    const auto earlier = [&](const Hop& other) {
      return other.sum_order < sum_order ||
             (other.sum_order == sum_order && other.node < context_.node());
    };
    int own = 0;
    while (own < hops_ && earlier(hop(own))) ++own;
    return own;
  }

  template <typename Total>
  SHUTTLE_HD void add_weights(Total total) const {
    for (const int slot : strided(warp_, claim_.piece() == 0 ? args_.topk : 0)) {
      args_.weights_out[claim_.token() * args_.topk + slot] = total(slot);
    }
  }

  /// This node's sum is rounded like any other node's, so that the result does not depend on where
  /// the token lives. It is kept in the output meanwhile, which is safe because a mover reads all
  /// terms of an element before it writes that element.
  SHUTTLE_HD void add_nodes() {
    const bool added = parts() > 1 || (parts() == 1 && row(0) == nullptr);
    if (added) {
      this->add_parts(claim_.piece(), args_.x_out + offset());
      mover_.flush();
      mover_.acquire();
    }
    const int own = own_term();
    const int terms = hops_ + (parts() > 0 ? 1 : 0);
    const auto is_own = [&](int term) { return term == own && parts() > 0; };
    const auto slot_of = [&](int term) {
      const Hop& one = hop(term < own ? term : term - (terms - hops_));
      return rdma_ring_from(one.node).slot(one.index);
    };
    const auto row_of = [&](int term) -> const std::byte* {
      if (term < 0) return args_.bias[term + args_.biases] + offset();
      if (terms == 0) return nullptr;
      if (!is_own(term)) return slot_of(term);
      return added ? args_.x_out + offset() : row(0);
    };
    const int count = max(args_.biases + terms, 1);
    const auto summand = [&](int i) -> Summand {
      return {row_of(i - args_.biases), 1, i + 1 == count ? args_.x_out + offset() : nullptr};
    };
    mover_.sum(args_.type, count, args_.split.bytes(claim_.piece()), summand, 0);
    add_weights([&](int slot) {
      float total = 0;
      for (const int term : range(terms)) {
        total += is_own(term) ? this->total_weight(slot) : args_.meta(slot_of(term)).weights[slot];
      }
      return total;
    });
  }

  /// Whichever warp reads a chunk's last slot returns its credit; there is no coordinator warp.
  SHUTTLE_HD void request_next_laps() {
    for (const int i : range(this->template complete_hops<Side::kIn>(hops_))) {
      request_chunk(hop(i).node, rdma_ring_from(hop(i).node).next_lap(hop(i).index));
    }
  }

  TokenClaim claim_;
  int hops_ = 0;
};

}  // namespace shuttle::protocol::throughput
