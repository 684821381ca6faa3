// The role that works through this rank's own tokens. It adds their rows from this node and, across
// nodes, the sums that it has ordered from the others.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/combine/collector.hpp"

namespace shuttle::protocol {

template <Warp W, Mover M>
class Reducer : public Collector<W, M> {
  using Base = Collector<W, M>;
  using Base::args_, Base::call_, Base::context_, Base::hop, Base::mover_, Base::parts, Base::row,
      Base::warp_;

 public:
  SHUTTLE_HD explicit Reducer(const CombineRole<W, M>& role) : Base(role) {}

  /// Orders the first lap of every link, with the other warps.
  SHUTTLE_HD void open_links() const {
    const int links = context_.nodes() - 1;
    while (true) {
      const int item = claim(warp_, context_.state().network.next_order, 1);
      if (item / links >= context_.network().layout.chunks()) return;
      order(context_.staggered_node(item % links), item / links);
    }
  }

  SHUTTLE_HD Step step() {
    const bool fresh = !claim_.held();
    if (fresh && !claim_.take(warp_, context_.state(), args_)) return Step::finished();
    if (context_.spans_nodes()) {
      if (fresh) list_nodes();
      const int peer = this->template awaited_rail_peer<Side::kIn>(hops_);
      if (peer >= 0) return Step::needs_rows_from(peer);
    }
    if (fresh || context_.spans_nodes()) {  // The gatherer uses the same list.
      this->list_parts(context_.node(), claim_.piece(),
                       [&](int place) { return pick(claim_.token(), context_.neighbour(place)); });
    }
    if (const auto obstacle = this->obstacle(claim_.piece())) return *obstacle;

    if (context_.spans_nodes()) {
      add_nodes();
    } else {
      add_rows(parts(), [&](int i) { return row(i); });
      add_weights([&](int slot) { return this->total_weight(slot); });
    }
    this->release_parts();
    if (context_.spans_nodes()) order_next_laps();
    claim_.drop();
    return Step::moved();
  }

 private:
  [[nodiscard]] SHUTTLE_HD Link<Side::kIn> link_from(int node) const {
    return this->template own_link<Side::kIn>(node);
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t offset() const {
    return args_.cut.offset(claim_.token(), claim_.piece());
  }

  [[nodiscard]] SHUTTLE_HD Pick pick(int token, int rank) const {
    return {args_.routes.by_rank.position(token, rank), args_.turn(token, rank, 1)};
  }
  [[nodiscard]] SHUTTLE_HD int turn_of(int node) const {
    return args_.turn(claim_.token(), context_.rank_at(node, 0), context_.neighbours());
  }

  /// The other nodes that have a part, in the order of the sum.
  SHUTTLE_HD void list_nodes() {
    hops_ = this->list_hops(claim_);
    if (args_.order_slots == 0) return;
    for (const int i : share(warp_, hops_)) {
      hop(i).turn = static_cast<std::int16_t>(turn_of(hop(i).node));
    }
    warp_.sync();
    sort_by_turn(warp_, &hop(0), hops_);
  }

  /// How many of those come before this node.
  [[nodiscard]] SHUTTLE_HD int own_term() const {
    const int turn = turn_of(context_.node());
    const auto earlier = [&](const Hop& other) {
      return other.turn < turn || (other.turn == turn && other.node < context_.node());
    };
    int own = 0;
    while (own < hops_ && earlier(hop(own))) ++own;
    return own;
  }

  template <typename RowAt>
  SHUTTLE_HD void add_rows(int count, RowAt row_at) {
    const std::int64_t at = offset();
    const int biases = args_.biases;
    mover_.sum(
        args_.type, biases + count, args_.cut.bytes(claim_.piece()),
        [&](int i) { return i < biases ? args_.bias[i] + at : row_at(i - biases); },
        args_.x_out + at);
  }

  template <typename Total>
  SHUTTLE_HD void add_weights(Total total) const {
    for (const int slot : share(warp_, claim_.piece() == 0 ? args_.topk : 0)) {
      args_.weights_out[claim_.token() * args_.topk + slot] = total(slot);
    }
  }

  /// This node's rows are rounded like any other's, so that a sum does not depend on where its
  /// token lives. They wait in the output: a mover reads all of a column before it writes it.
  SHUTTLE_HD void add_nodes() {
    if (parts() > 1) {
      this->add_parts(claim_.piece(), args_.x_out + offset());
      mover_.flush();
      mover_.acquire();
    }
    const int own = own_term();
    const int terms = hops_ + (parts() > 0 ? 1 : 0);
    const auto is_own = [&](int term) { return term == own && parts() > 0; };
    const auto slot_of = [&](int term) {
      const Hop& one = hop(term < own ? term : term - (terms - hops_));
      return link_from(one.node).slot(one.index);
    };
    add_rows(terms, [&](int term) -> const std::byte* {
      if (!is_own(term)) return slot_of(term);
      return parts() > 1 ? args_.x_out + offset() : row(0);
    });
    add_weights([&](int slot) {
      float total = 0;
      for (const int term : below(terms)) {
        total += is_own(term) ? this->total_weight(slot) : args_.note(slot_of(term)).weights[slot];
      }
      return total;
    });
  }

  /// The credit coordinator's part falls to whichever warp reads a chunk's last slot.
  SHUTTLE_HD void order_next_laps() {
    for (const int i : below(this->template complete_hops<Side::kIn>(hops_))) {
      order(hop(i).node, link_from(hop(i).node).next_lap(hop(i).index));
    }
  }

  SHUTTLE_HD void order(int node, int chunk) const {
    const Routes& routes = args_.routes;
    const Link<Side::kIn> link = link_from(node);
    if (link.slots_in(chunk) == 0) return;
    for (const int job : share(warp_, link.slots_in(chunk) * context_.neighbours())) {
      const int slot = job / context_.by_node_size;
      const int place = job - slot * context_.neighbours();
      const int index = link.first_slot(chunk) + slot;
      const int token = routes.by_rank.token_at(index / args_.cut.pieces, routes.node_target(node),
                                                routes.tiles());
      link.order(index)[place] = pick(token, context_.rank_at(node, place)).word();
    }
    call_.send_each(warp_, 1, [&](int /*only*/) { return link.credit(chunk); });
  }

  TokenClaim claim_;
  int hops_ = 0;
};

}  // namespace shuttle::protocol
