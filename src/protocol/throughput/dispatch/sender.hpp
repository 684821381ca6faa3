// The role that works through this rank's own tokens. It reads each once, passes it on to its
// ranks in this node, and writes it to the RDMA ring of each of its other nodes.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "protocol/throughput/dispatch/scatterer.hpp"

namespace shuttle::protocol::throughput {

template <Warp W, Mover M, Variant V>
class Sender : public Scatterer<W, M, V> {
  using Base = Scatterer<W, M, V>;
  using Base::args_, Base::call_, Base::context_, Base::hop, Base::mover_, Base::warp_;

 public:
  /// `batch` is what a puller takes. A sender's step has more to set up, and so takes
  /// more, as far as the ring allows and each of the `warps` still gets some. Rows that only go in
  /// place have no fence to share, and gain nothing from more than two.
  SHUTTLE_HD Sender(const DispatchRole<W, M, V>& role, int batch, int warps)
      : Base(role), has_pullers_(this->has_pullers(context_.node())) {
    if (context_.spans_nodes()) return;
    const int wanted = has_pullers_ ? min(2 * batch, args_.batch) : min(batch, 2);
    batch_ = min(min(wanted, this->capacity()), args_.routes.tokens / (2 * warps) + 1);
    if (batch_ > 2) batch_ -= batch_ % 2;  // A mover loads rows of half a piece in pairs.
  }

  /// A batch shares one wait for credits and one fence. Across nodes it is a single piece.
  SHUTTLE_HD Step step() {
    const bool fresh = claim_.held() == 0;
    if (fresh &&
        !claim_.take(warp_, context_.state(), args_, batch_ * args_.batches_per_claim(), tokens()))
      return Step::finished();
    if (context_.spans_nodes()) {
      if (!hops_listed_) hops_ = this->list_hops(claim_);
      hops_listed_ = true;
      const int peer = this->template awaited_rail_peer<Side::kOut>(hops_);
      if (peer >= 0) return Step::needs_credit_from(peer);
    }
    const int count = min(claim_.held(), batch_);
    const int first = send_index();
    const int peer = this->awaited_puller(context_.node(), first, count);
    if (peer >= 0) return Step::needs_credit_from(peer);

    const bool fills_slots = first >= 0 || hops() > 0;
    if (fills_slots) mover_.acquire();
    if (SHUTTLE_FAULT(batch_published_before_its_rows) && count > 1)
      this->publish(context_.node(), first + (first < 0 ? 0 : 1), count - 1);
    if (!send_pieces(first, count)) return Step::rejects(context_.rank);
    claim_.drop(args_, count);
    if (fills_slots) this->publish(context_.node(), first, count);
    if (hops() > 0) put_full_chunks();
    hops_listed_ = false;
    return Step::moved();
  }

 private:
  /// With `sent_tokens`, a claim counts the entries of that list.
  [[nodiscard]] SHUTTLE_HD int tokens() const {
    const Routes& routes = args_.routes;
    return args_.sent_tokens == nullptr ? routes.tokens : routes.tokens_into_node[context_.rank];
  }

  SHUTTLE_HD bool send_pieces(int index, int count) {
    const int token =
        args_.sent_tokens == nullptr ? claim_.token() : args_.sent_tokens[claim_.token()];
    const int piece = claim_.piece();
    const bool encodes = args_.encoding.format != Quantization::kNone;
    const Pieces pieces{
        context_.node(),
        token,
        count,
        piece,
        index,
        args_.x + args_.split.offset(token, piece) * args_.input_ratio,
        encodes ? ScaleSource{} : args_.scales.from(token, args_.scale_split.offset(0, piece)),
        args_.encoding.format};
    const bool valid = this->scatter(
        pieces,
        [&](int i, int local_rank) { return position(token + i, context_.node(), local_rank); },
        [&](int i, int k) {
          return args_.routes.expert_major ? choose_row(token + i, k) : choose_expert(token + i, k);
        },
        hops(), [&](int j) { return slot(j); });
    for (const int j : range(hops())) write_hop_meta(j, token);
    return valid;
  }

  SHUTTLE_HD void write_hop_meta(int j, int token) const {
    const TokenMeta meta = args_.meta(slot(j));
    if (is_leader(warp_)) meta.token() = token;
    for (const int k : strided(warp_, int{args_.record.topk}))
      meta.topk_entry(k) = this->topk_entry(k);
    for (const int local_rank : strided(warp_, context_.local_ranks()))
      meta.position(local_rank) = position(token, hop(j).node, local_rank);
  }

  [[nodiscard]] SHUTTLE_HD int hops() const { return context_.spans_nodes() ? hops_ : 0; }
  [[nodiscard]] SHUTTLE_HD RdmaRing<Side::kOut, V> rdma_ring(int i) const {
    return this->template own_rdma_ring<Side::kOut>(hop(i).node);
  }
  [[nodiscard]] SHUTTLE_HD std::byte* slot(int i) const { return rdma_ring(i).slot(hop(i).index); }
  [[nodiscard]] SHUTTLE_HD int position(int token, int node, int local_rank) const {
    return args_.routes.by_rank.position(token, context_.rank_at(node, local_rank));
  }

  /// Across nodes, only the tokens that stay in this node take slots of the send ring.
  [[nodiscard]] SHUTTLE_HD int send_index() const {
    if (!has_pullers_) return -1;
    const Routes& routes = args_.routes;
    const int at =
        context_.spans_nodes() && args_.sent_tokens == nullptr
            ? routes.by_rank.position(claim_.token(), routes.node_target(context_.node()))
            : claim_.token();
    return at < 0 ? -1 : at * args_.split.pieces + claim_.piece();
  }

  [[nodiscard]] SHUTTLE_HD TopkEntry choose_expert(int token, int slot) const {
    const Placement& placement = args_.routes.placement;
    const int entry = token * args_.record.topk + slot;
    const std::uint32_t weight = args_.weights == nullptr ? 0 : args_.weights[entry];
    const std::int64_t id = args_.ids[entry];
    if (!placement.holds(id)) return {-1, -1, 0};  // An earlier stage has refused all but -1.
    const int owner = placement.owner(static_cast<int>(id));
    return {owner, static_cast<int>(id) - placement.first(owner), weight};
  }

  /// Slots that repeat an expert share one row, whose weight is the sum of theirs.
  [[nodiscard]] SHUTTLE_HD TopkEntry choose_row(int token, int slot) const {
    const Routes& routes = args_.routes;
    const int first = token * routes.topk;
    const int expert = routes.ids[first + slot];
    if (expert == kNoExpert) return {-1, -1, 0};
    float weight = 0;
    bool repeats = false;
    for (int other = 0; other < routes.topk; ++other) {
      if (routes.ids[first + other] != expert) continue;
      repeats |= other < slot;
      if (args_.weights != nullptr) weight += std::bit_cast<float>(args_.weights[first + other]);
    }
    const int row = routes.first_rows[expert] + routes.by_expert.position(token, expert);
    return {routes.placement.owner(expert), repeats ? flipped(row) : row,
            std::bit_cast<std::uint32_t>(weight)};
  }

  /// Whichever warp fills a chunk's last slot sends the chunk; there is no coordinator warp.
  SHUTTLE_HD void put_full_chunks() {
    const int full = this->template complete_hops<Side::kOut>(hops_);
    call_.send_each(warp_, full, [&](int i) {
      return rdma_ring(i).chunk_put(rdma_ring(i).chunk_of(hop(i).index));
    });
  }

  bool has_pullers_;
  int batch_ = 1;
  TokenClaim claim_;
  int hops_ = 0;
  bool hops_listed_ = false;
};

}  // namespace shuttle::protocol::throughput
