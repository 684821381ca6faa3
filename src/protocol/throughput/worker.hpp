// How warps share the moving of rows. Dispatch and combine each have three *roles*. One works
// through this rank's own tokens, one through the rings that it has with its local peers, and one,
// across nodes, through the tokens that it relays. Warps are not specialised: each takes a step of
// every role, round-robin.
//
// Why this cannot deadlock, with any number of warps:
// - A step either moves all that it holds or returns at once. No role blocks another.
// - Work is claimed in order, so a source's earliest unfinished piece is held by a running warp, on
//   every rank that it has yet to pass.
// - Every ring serves one source. That piece therefore needs only slots whose previous pieces are
//   earlier still, and so are finished. A chunk also waits for later pieces, but their own credits
//   depend only on chunks that ended before them.
// - A batch waits for all of its slots. But each end's is a single piece or at most a quarter of
// the
//   ring, so the slots that a writer's batch needs were in readers' batches that ended before it.
// - A send ring has several readers, and its slot waits for them all. The argument holds for each.
// - A warp holds one claim per ring, so a full ring never holds up another.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/sync/progress.hpp"
#include "protocol/throughput/ring_scheduler.hpp"

namespace shuttle::protocol::throughput {

/// The result of one step of a role.
struct Step {
  enum class Kind : std::uint8_t { kCorrupt, kMoved, kStarved, kHeldUp, kFinished };
  Kind kind;
  int peer;  // The one that is awaited, or that sent a number out of range.

  SHUTTLE_HD static Step rejects(int peer) { return {Kind::kCorrupt, peer}; }
  SHUTTLE_HD static Step moved() { return {Kind::kMoved, 0}; }
  SHUTTLE_HD static Step needs_rows_from(int peer) { return {Kind::kStarved, peer}; }
  SHUTTLE_HD static Step needs_credit_from(int peer) { return {Kind::kHeldUp, peer}; }
  SHUTTLE_HD static Step finished() { return {Kind::kFinished, 0}; }
};

/// The results of one step of each role.
struct StepResults {
  bool moved = false;
  int rejected = -1;
  Awaited awaited;

  SHUTTLE_HD void include(Step step) {
    moved |= step.kind == Step::Kind::kMoved;
    if (step.kind == Step::Kind::kCorrupt) rejected = step.peer;
    if (SHUTTLE_FAULT(only_one_roles_wait_named) && awaited.any()) return;
    if (step.kind == Step::Kind::kStarved) awaited.add(step.peer, Phase::kRows);
    if (step.kind == Step::Kind::kHeldUp) awaited.add(step.peer, Phase::kCredit);
  }
};

/// A piece of one of this rank's own tokens, on the RDMA ring with another node.
struct Hop {
  std::int16_t node;
  std::int16_t sum_order;  // In a combine's sum.
  std::int32_t index;
};

/// The lists that a warp keeps from one step to the next.
template <Variant V>
struct WarpClaims {
  std::array<std::int32_t, kSchedulerRings<V>> in_rings;
  std::array<std::int32_t, V::kNodes> in_rdma_rings;
  std::array<Hop, V::kNodes> hops;
};

/// What a warp has to work with, in any role.
template <Warp W, Mover M, Variant V, typename Args, typename Scratch>
class Role {
 public:
  SHUTTLE_HD Role(const W& warp, M& mover, const Call<V>& call, const Args& args,
                  const Peers<V>& peers, Scratch& scratch)
      : warp_(warp),
        mover_(mover),
        call_(call),
        context_(call.context()),
        args_(args),
        peers_(peers),
        scratch_(scratch),
        stamp_(context_.state().stamp) {}

  /// The bytes that this thread has counted between ranks.
  [[nodiscard]] SHUTTLE_HD std::uint64_t traffic() const { return traffic_; }

 protected:
  /// For the tokens that come from `node`.
  [[nodiscard]] SHUTTLE_HD Ring<V> ring_to(int node, int local_rank) const {
    return {context_, args_.ring, stamp_, node, context_.local_rank(), local_rank};
  }
  [[nodiscard]] SHUTTLE_HD Ring<V> ring_from(int node, int local_rank) const {
    return {context_, args_.ring, stamp_, node, local_rank, context_.local_rank()};
  }
  [[nodiscard]] SHUTTLE_HD const TokenRange& there(int node, int local_rank) const {
    return peers_.there[context_.rank_at(node, local_rank)];
  }

  template <Side kSide>
  [[nodiscard]] SHUTTLE_HD RdmaRing<kSide, V> own_rdma_ring(int node) const {
    return {context_, args_.rdma_ring, node, peers_.sent[node]};
  }
  template <Side kSide>
  [[nodiscard]] SHUTTLE_HD RdmaRing<kSide, V> relayed_rdma_ring(int node) const {
    return {context_, args_.rdma_ring, node, peers_.relayed[node].pieces};
  }

  [[nodiscard]] SHUTTLE_HD Hop& hop(int i) const { return scratch_.claims.hops[i]; }

  /// Lists the piece's hops, by ascending node, and returns how many there are.
  SHUTTLE_HD int list_hops(const TokenClaim& claim) {
    const Routes& routes = args_.routes;
    int position = -1;
    return compact(
        warp_, context_.nodes(),
        [&](int node) {
          position = routes.by_rank.position(claim.token(), routes.node_target(node));
          return position >= 0 && node != context_.node();
        },
        [&](int index, int node) {
          hop(index) = {static_cast<std::int16_t>(node), 0,
                        position * args_.split.pieces + claim.piece()};
        });
  }

  /// The rail peer of the first of those hops whose slot is not ready, or -1.
  template <Side kSide>
  [[nodiscard]] SHUTTLE_HD int awaited_rail_peer(int hops) const {
    const int unready = first_unready(
        warp_, hops, [&](int i) { return own_rdma_ring<kSide>(hop(i).node).ready(hop(i).index); });
    return unready < 0 ? -1 : context_.rail_peer(hop(unready).node);
  }

  /// Counts the hops' slots as done, and keeps only the hops that complete a chunk.
  template <Side kSide>
  SHUTTLE_HD int complete_hops(int hops) {
    Hop one{};
    return compact(
        warp_, hops,
        [&](int i) {
          one = hop(i);
          return own_rdma_ring<kSide>(one.node).completes(one.index);
        },
        [&](int index, int /*i*/) { hop(index) = one; });
  }

  /// A piece of a token that this rank relays.
  struct Relayed {
    int node;
    int index;
    bool any;  // False when no RDMA ring has any left.
    bool ready;
  };

  [[nodiscard]] SHUTTLE_HD RingScheduler<W> relay_scheduler(int start, int run = 1) const {
    const Rings rdma_rings{0, context_.nodes(), peers_.relayed.data(),
                           context_.state().network.next_from_node.data()};
    return {warp_, rdma_rings, 1, start, scratch_.claims.in_rdma_rings.data(), run};
  }

  /// Whether each `position_at(local_rank)` that came from the rail peer in `node` is one of its
  /// tokens.
  template <typename PositionAt>
  [[nodiscard]] SHUTTLE_HD bool positions_in_range(int node, PositionAt position_at) const {
    bool valid = true;
    for (const int local_rank : strided(warp_, context_.local_ranks())) {
      valid &=
          position_at(local_rank) <
          args_.routes.tokens_between(context_.rail_peer(node), context_.local_peer(local_rank));
    }
    return warp_.all(valid);
  }

  template <Side kSide>
  SHUTTLE_HD Relayed next_relayed(RingScheduler<W>& scheduler) const {
    const auto ready = [&](int node, int index) {
      return relayed_rdma_ring<kSide>(node).ready(index);
    };
    const Batch batch = scheduler.next(ready);
    const bool any = batch.count > 0;
    return {batch.ring, batch.first, any,
            any && warp_.all(!is_leader(warp_) || ready(batch.ring, batch.first))};
  }

  /// Whether the one slot that the whole warp has worked on completes its chunk.
  template <Side kSide>
  [[nodiscard]] SHUTTLE_HD bool completes(const RdmaRing<kSide, V>& rdma_ring, int index) const {
    warp_.sync();  // The leader's release must cover every thread's accesses.
    return !warp_.all(!is_leader(warp_) || !rdma_ring.completes(index));
  }

  W warp_;
  M& mover_;
  const Call<V>& call_;
  const Context<V>& context_;
  const Args& args_;
  const Peers<V>& peers_;
  Scratch& scratch_;
  std::uint64_t traffic_ = 0;

 private:
  std::uint64_t stamp_;
};

/// Steps the roles until all have finished or the call has failed. They go downstream first: rows
/// that leave a ring soon after they came are still in cache.
template <Warp W, Variant V, typename... Roles>
SHUTTLE_HD void work(const W& warp, const Call<V>& call, Roles&... roles) {
  SpinWait spin_wait;
  Progress progress;
  while (true) {
    StepResults results;
    (results.include(roles.step()), ...);
    if (results.rejected >= 0) {
      if (is_leader(warp)) call.reject(results.rejected);
      return;
    }
    if (results.moved) {
      spin_wait.renew();
      progress.note(call);
      continue;
    }
    if (!results.awaited.any()) return;
    if (!warp.all(!is_leader(warp) || spin_wait.keep_waiting(call, results.awaited))) return;
  }
}

}  // namespace shuttle::protocol::throughput
