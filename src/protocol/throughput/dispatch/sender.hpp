// The role that works through this rank's own tokens. It reads each once, and writes it to its
// ranks in this node and to the RDMA ring of each of its other nodes.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "protocol/throughput/dispatch/scatterer.hpp"

namespace shuttle::protocol::throughput {

template <Warp W, Mover M, Variant V>
class Sender : public Scatterer<W, M, V> {
  using Base = Scatterer<W, M, V>;
  using Base::args_, Base::call_, Base::context_, Base::hop, Base::scratch_, Base::warp_;

 public:
  SHUTTLE_HD explicit Sender(const DispatchRole<W, M, V>& role) : Base(role) {}

  SHUTTLE_HD Step step() {
    const bool fresh = !claim_.held();
    if (fresh && !claim_.take(warp_, context_.state(), args_)) return Step::finished();
    if (context_.spans_nodes()) {
      if (fresh) hops_ = this->list_hops(claim_);
      const int peer = this->template awaited_rail_peer<Side::kOut>(hops_);
      if (peer >= 0) return Step::needs_credit_from(peer);
    }
    if (fresh || context_.spans_nodes()) {  // The Forwarder overwrites the same lists.
      read_topk_entries();
      const int lacking = this->list_destinations(
          context_.node(), claim_.piece(),
          [&](int local_rank) { return position_at(context_.local_peer(local_rank)); });
      if (lacking >= 0) return Step::rejects(lacking);
    }
    const int peer = this->awaited_local_peer(context_.node());
    if (peer >= 0) return Step::needs_credit_from(peer);

    this->scatter(
        piece_ref(), hops(), [&](int i) { return slot(i); }, [&] { write_forward_meta(); });
    if (hops() > 0) put_full_chunks();
    claim_.drop();
    return Step::moved();
  }

 private:
  [[nodiscard]] SHUTTLE_HD int hops() const { return context_.spans_nodes() ? hops_ : 0; }
  [[nodiscard]] SHUTTLE_HD RdmaRing<Side::kOut, V> rdma_ring(int i) const {
    return this->template own_rdma_ring<Side::kOut>(hop(i).node);
  }
  [[nodiscard]] SHUTTLE_HD std::byte* slot(int i) const { return rdma_ring(i).slot(hop(i).index); }
  [[nodiscard]] SHUTTLE_HD int position_at(int rank) const {
    return args_.routes.by_rank.position(claim_.token(), rank);
  }

  [[nodiscard]] SHUTTLE_HD PieceRef piece_ref() const {
    return {context_.node(), claim_.token(), claim_.piece(),
            args_.x + args_.split.offset(claim_.token(), claim_.piece()),
            args_.scales.from(claim_.token(), args_.scale_split.offset(0, claim_.piece()))};
  }

  SHUTTLE_HD void read_topk_entries() {
    warp_.sync();  // Nobody still reads the last token's.
    for (const int slot : strided(warp_, args_.record.topk)) {
      scratch_.topk_entries[slot] =
          args_.routes.expert_major ? choose_row(slot) : choose_expert(slot);
    }
  }

  [[nodiscard]] SHUTTLE_HD TopkEntry choose_expert(int slot) const {
    const Placement& placement = args_.routes.placement;
    const int entry = claim_.token() * args_.record.topk + slot;
    const std::uint32_t weight = args_.weights == nullptr ? 0 : args_.weights[entry];
    const std::int64_t id = args_.ids[entry];
    if (!placement.holds(id)) return {-1, -1, 0};  // An earlier stage has refused all but -1.
    const int owner = placement.owner(static_cast<int>(id));
    return {owner, static_cast<int>(id) - placement.first(owner), weight};
  }

  /// Slots that repeat an expert share one row, whose weight is the sum of theirs.
  [[nodiscard]] SHUTTLE_HD TopkEntry choose_row(int slot) const {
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

  SHUTTLE_HD void write_forward_meta() const {
    for (const int i : range(hops())) {
      const ForwardMeta forward_meta = args_.forward_meta(slot(i));
      if (is_leader(warp_)) forward_meta.token() = claim_.token();
      for (const int k : strided(warp_, args_.record.topk))
        forward_meta.topk_entry(k) = scratch_.topk_entries[k];
      for (const int local_rank : strided(warp_, context_.local_ranks())) {
        forward_meta.position(local_rank) = position_at(context_.rank_at(hop(i).node, local_rank));
      }
    }
  }

  /// Whichever warp fills a chunk's last slot sends the chunk; there is no coordinator warp.
  SHUTTLE_HD void put_full_chunks() {
    const int full = this->template complete_hops<Side::kOut>(hops_);
    call_.send_each(warp_, full, [&](int i) {
      return rdma_ring(i).chunk_put(rdma_ring(i).chunk_of(hop(i).index));
    });
  }

  TokenClaim claim_;
  int hops_ = 0;
};

}  // namespace shuttle::protocol::throughput
