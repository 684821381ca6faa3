// The role that works through this rank's own tokens. It weighs and adds all of a token's terms,
// from this node and from the others, and rounds once.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/combine/terms/collector.hpp"

namespace shuttle::protocol::throughput {

template <Warp W, Mover M, Variant V>
class TermReducer : public TermCollector<W, M, V> {
  using Base = TermCollector<W, M, V>;
  using Base::args_, Base::call_, Base::context_, Base::hop, Base::mover_, Base::term, Base::warp_;

 public:
  SHUTTLE_HD explicit TermReducer(const TermRole<W, M, V>& role) : Base(role) {}

  SHUTTLE_HD Step step() {
    const bool fresh = claim_.held() == 0;
    if (fresh && !claim_.take(warp_, context_.state(), args_)) return Step::finished();
    if (context_.spans_nodes()) {
      if (fresh) hops_ = this->list_hops(claim_);
      const int peer = this->template awaited_rail_peer<Side::kIn>(hops_);
      if (peer >= 0) return Step::needs_rows_from(peer);
    }
    if (fresh || context_.spans_nodes()) {  // The TermRelay overwrites the same list.
      count_ = list_terms(claim_.token(), 0, context_.ranks);
      number_terms(claim_.token(), claim_.piece(), count_, context_.node());
      find_slots();
    }
    if (const auto obstacle = this->obstacle(context_.node(), count_, claim_.piece()))
      return *obstacle;

    add_terms();
    this->release_terms(context_.node(), count_, claim_.piece());
    if (context_.spans_nodes()) {
      for (const int i : range(this->template complete_hops<Side::kIn>(hops_))) {
        request_chunk(hop(i).node, rdma_ring_from(hop(i).node).next_lap(hop(i).index));
      }
    }
    claim_.drop(args_);
    return Step::moved();
  }

  /// Returns the chunk's credit, with the terms that it is to bring.
  SHUTTLE_HD void request_chunk(int node, int chunk) const {
    const Routes& routes = args_.routes;
    const RdmaRing<Side::kIn, V> rdma_ring = rdma_ring_from(node);
    if (rdma_ring.slots_in(chunk) == 0) return;
    int first = 0;
    for (const int slot : range(rdma_ring.slots_in(chunk))) {
      const int index = rdma_ring.first_slot(chunk) + slot;
      const int token = routes.by_rank.token_at(index / args_.split.pieces,
                                                routes.node_target(node), routes.tiles());
      const int count = list_terms(token, context_.rank_at(node, 0), context_.local_ranks());
      number_terms(token, index % args_.split.pieces, count, node);
      const TermList list(rdma_ring.gather_list(index));
      if (is_leader(warp_)) {
        list.first() = first;
        list.count() = count;
      }
      for (const int i : strided(warp_, count)) {
        list.local_rank(i) = context_.local_rank_of(term(i).rank);
        list.index(i) = term(i).index;
      }
      first += count;
    }
    call_.send_each(warp_, 1, [&](int /*only*/) { return rdma_ring.credit(chunk); });
  }

 private:
  [[nodiscard]] SHUTTLE_HD RdmaRing<Side::kIn, V> rdma_ring_from(int node) const {
    return this->template own_rdma_ring<Side::kIn>(node);
  }

  /// Lists the token's terms on `ranks` ranks from `first` on, in the order of the sum, and returns
  /// how many there are.
  [[nodiscard]] SHUTTLE_HD int list_terms(int token, int first, int ranks) const {
    const Routes& routes = args_.routes;
    const auto note = [&](int i, int rank, int sum_order) {
      term(i).rank = static_cast<std::int16_t>(rank);
      term(i).sum_order = static_cast<std::int16_t>(sum_order);
      term(i).index = 0;
    };
    if (args_.terms.by_expert) {
      const std::int16_t* ids = routes.ids + std::int64_t{token} * routes.topk;
      const int low = routes.placement.first(first);
      const int high = routes.placement.first(first + ranks);
      return compact(
          warp_, routes.topk,
          [&](int k) {
            return ids[k] >= low && ids[k] < high && none_after(ids, k, routes.topk, ids[k]);
          },
          [&](int i, int k) { note(i, routes.placement.owner(ids[k]), k); });
    }
    const int count = compact(
        warp_, ranks, [&](int i) { return routes.by_rank.position(token, first + i) >= 0; },
        [&](int index, int i) {
          if (index < routes.topk) note(index, first + i, args_.sum_order(token, first + i, 1));
        });
    // Only a caller's own `token_in_rank` can name more ranks than the token has slots.
    if (count > routes.topk && is_leader(warp_)) call_.reject(context_.rank);
    if (args_.order_slots > 0) sort_by_sum_order(warp_, &term(0), min(count, routes.topk));
    return min(count, routes.topk);
  }

  /// Gives each listed term from `node` its index in the ring from its rank.
  SHUTTLE_HD void number_terms(int token, int piece, int count, int node) const {
    const Routes& routes = args_.routes;
    const auto in_node = [&](int i) { return context_.node_of(term(i).rank) == node; };
    if (args_.terms.by_expert) {  // Earlier tokens have a term for each of their experts there.
      const Placement& placement = routes.placement;
      pipeline(
          warp_, count * ceil_div(placement.experts, placement.ranks),
          [&](int job) {
            const int rank = term(job % count).rank;
            const int expert = placement.first(rank) + job / count;
            const bool counts = in_node(job % count) && expert < placement.first(rank + 1);
            return counts ? routes.by_expert.before(token, expert) : 0;
          },
          [&](int job, int earlier) {
            if (earlier != 0) tally(term(job % count).index, earlier);
          });
      warp_.sync();
    }
    for (const int i : strided(warp_, count)) {
      const auto on_same_rank = [&](int other) { return term(other).rank == term(i).rank; };
      const int before =
          args_.terms.by_expert ? term(i).index : routes.by_rank.position(token, term(i).rank);
      term(i).index = before * args_.split.pieces + piece * count_if(count, on_same_rank) +
                      count_if(i, on_same_rank);
    }
    warp_.sync();
  }

  /// A term from another node lies where this rank's own gather list asked for it. That list stays
  /// until the whole chunk has been read.
  SHUTTLE_HD void find_slots() const {
    const Routes& routes = args_.routes;
    for (const int i : strided(warp_, count_)) {
      if (this->is_local(i)) {
        term(i).slot = this->ring(context_.node(), i).slot(term(i).index);
        continue;
      }
      const int node = context_.node_of(term(i).rank);
      const int position = routes.by_rank.position(claim_.token(), routes.node_target(node));
      const int index = position * args_.split.pieces + claim_.piece();
      const RdmaRing<Side::kIn, V> rdma_ring = rdma_ring_from(node);
      const int earlier =
          count_if(i, [&](int other) { return context_.node_of(term(other).rank) == node; });
      term(i).slot = this->in_chunk(rdma_ring, index,
                                    TermList(rdma_ring.gather_list(index)).first() + earlier);
    }
    warp_.sync();
  }

  template <typename Wanted>
  [[nodiscard]] SHUTTLE_HD static int count_if(int count, Wanted wanted) {
    int found = 0;
    for (const int i : range(count)) found += wanted(i) ? 1 : 0;
    return found;
  }

  SHUTTLE_HD void add_terms() {
    const std::int64_t at = args_.split.offset(claim_.token(), claim_.piece());
    const int biases = args_.biases;
    const int count = max(biases + count_, 1);
    const auto summand = [&](int i) -> Summand {
      std::byte* const to = i + 1 == count ? args_.x_out + at : nullptr;
      if (i < biases) return {args_.bias[i] + at, 1, to};
      if (count_ == 0) return {nullptr, 1, to};
      return {term(i - biases).x, term(i - biases).factor, to};
    };
    mover_.sum(args_.type, count, args_.split.bytes(claim_.piece()), summand, 0);
    for (const int slot : strided(warp_, claim_.piece() == 0 ? args_.topk : 0)) {
      float total = 0;
      for (const int i : range(count_)) total += args_.meta(term(i).slot).weights[slot];
      args_.weights_out[claim_.token() * args_.topk + slot] = total;
    }
  }

  TokenClaim claim_;
  int hops_ = 0;
  int count_ = 0;
};

}  // namespace shuttle::protocol::throughput
