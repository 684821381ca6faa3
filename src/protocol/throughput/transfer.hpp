// What dispatch and combine have in common: their arguments, and what a block knows of its peers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/sync/handshake.hpp"
#include "protocol/throughput/mover.hpp"
#include "protocol/throughput/rdma_ring.hpp"
#include "protocol/throughput/ring.hpp"
#include "protocol/throughput/routes.hpp"

namespace shuttle::protocol::throughput {

/// A call that takes the whole GPU waits for late peers in a launch of one block. It could
/// otherwise starve another library's collective, which those peers may be waiting for.
enum class Part : std::uint8_t { kWhole, kHandshake, kAfterHandshake };

struct CommonArgs {
  CallHeader header;
  CallRecord call_record;
  Routes routes;
  TokenRows token_rows;
  RowSplit split;
  RingShape ring;
  RdmaRingShape rdma_ring;
  int batch;  // The most pieces that a role takes in one step; see `batch_for`.
  Part part;

  /// The header, with what only the device knows.
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD CallHeader full_header(const Context<V>& context) const {
    const Summary& summary = *routes.summary;
    CallHeader full = header;
    const bool fits = summary.belongs_to(context) && summary.tokens_out == routes.tokens;
    full[Field::kHandle] = fits ? static_cast<std::int64_t>(summary.id) : 0;
    full.rows_needed = summary.rows_in;
    return full;
  }
  [[nodiscard]] SHUTTLE_HD int pieces_of(int tokens) const {
    return static_cast<int>(min<std::int64_t>(std::int64_t{tokens} * split.pieces, INT32_MAX));
  }
  // On the RDMA ring with a node: the pieces of this rank's own tokens, and of its rail peer's.
  [[nodiscard]] SHUTTLE_HD int pieces_sent(int node) const {
    return pieces_of(routes.tokens_sent[node]);
  }
  [[nodiscard]] SHUTTLE_HD int pieces_relayed(int node) const {
    return pieces_of(routes.tokens_relayed[node]);
  }
};

/// A rank's tensors, if this rank can reach them in place; else null.
struct Tensors {
  std::byte* x;
  std::byte* scales;
};

/// The tokens that one target receives from one source.
struct TokenRange {
  int first;   // Where they start among those that the target receives.
  int pieces;  // If they use a ring; else 0.
};

/// What a block knows of its peers. A rank is the *relay*, in its node, of every source on its
/// rail: it carries that source's tokens to its local peers and collects their rows, just as it
/// does its own.
template <Variant V>
struct Peers {
  PerLocalRank<Tensors> tensors;
  PerLocalRank<std::int32_t> rows;          // The rows that the call uses of those tensors.
  std::array<TokenRange, V::kRanks> there;  // [the source's node][the target's local rank]
  std::array<TokenRange, V::kRanks> here;   // By source, with this rank as the target.
  // The pieces on the RDMA rings, by node.
  std::array<std::int32_t, V::kNodes> sent;
  std::array<TokenRange, V::kNodes> relayed;

  /// A piece of a row that a local peer has named, or null if it has no such row within reach.
  [[nodiscard]] SHUTTLE_HD const std::byte* piece_at(int local_rank, const RowSplit& split, int row,
                                                     int piece) const {
    const std::byte* x = tensors[local_rank].x;
    const bool held = x != nullptr && row >= 0 && row < rows[local_rank];
    return held ? x + split.offset(row, piece) : nullptr;
  }
};

/// Whether `rows` rows at `offset`, as a local peer's header gives them, lie in its heap.
template <Variant V>
SHUTTLE_HD bool heap_holds(const HeapContext<V>& context, int local_rank, std::int64_t offset,
                           std::int64_t rows, std::int64_t row_bytes) {
  const std::int64_t bytes = context.heap_bytes(local_rank);
  return offset == kNotInHeap || (offset >= 0 && offset <= bytes && offset % kRowAlignment == 0 &&
                                  rows * row_bytes <= bytes - offset);
}

namespace detail {

/// Whether a local peer has the rows that this rank's handle gives it.
template <Variant V>
SHUTTLE_HD bool holds_its_rows(const HeapContext<V>& context, const CommonArgs& args,
                               int local_rank, const CallHeader& theirs) {
  const std::int64_t tokens =
      args.routes.first_token(context.ranks, context.local_peer(local_rank));
  return tokens <= theirs.rows_needed && theirs.rows_needed <= INT32_MAX &&
         tokens * args.split.pieces <= INT32_MAX &&
         heap_holds(context, local_rank, theirs.x_offset, theirs.rows_needed, args.split.row_bytes);
}

}  // namespace detail

/// The handshake of a dispatch or a combine. Returns whether this launch goes on to move rows.
template <Block B, Variant V>
[[nodiscard]] SHUTTLE_HD bool open_transfer(const B& block, const Call<V>& call,
                                            const CallHeader& header, const CommonArgs& args) {
  const bool posts_header = block.index() == 0 && args.part != Part::kAfterHandshake;
  return handshake(block, call, header, args.call_record, posts_header) &&
         args.part != Part::kHandshake;
}

/// Fills in `peers`, unless a local peer's header is invalid and the call fails.
/// `valid(local_rank)` adds the caller's checks, `reach(local_rank)` gives the addresses of its
/// tensors, and `uses_ring(target, relay)` says whether tokens use a ring between those two
/// local ranks.
template <ThreadGroup T, Variant V, typename Valid, typename Reach, typename UsesRing>
[[nodiscard]] SHUTTLE_HD bool resolve_peers(const T& group, const HeapContext<V>& context,
                                            const Call<V>& call, const CommonArgs& args,
                                            Valid valid, Reach reach, UsesRing uses_ring,
                                            Peers<V>& peers) {
  const Routes& routes = args.routes;
  const auto token_range_of = [&](int source, int local_rank) -> TokenRange {
    const int target = context.local_peer(local_rank);
    const int tokens = uses_ring(local_rank, context.local_rank_of(source))
                           ? routes.tokens_between(source, target)
                           : 0;
    return {routes.first_token(source, target), args.pieces_of(tokens)};
  };
  int culprit = -1;
  for (const int local_rank : strided(backwards(group), context.local_ranks())) {
    const CallHeader& theirs = call.header_message(context.local_peer(local_rank)).header;
    if (detail::holds_its_rows(context, args, local_rank, theirs) && valid(local_rank)) {
      peers.tensors[local_rank] = reach(local_rank);
      peers.rows[local_rank] = static_cast<std::int32_t>(theirs.rows_needed);
    } else {
      culprit = context.local_peer(local_rank);
    }
  }
  for (const int rank : strided(group, context.ranks)) {
    peers.there[rank] =
        token_range_of(context.rail_peer(context.node_of(rank)), context.local_rank_of(rank));
    peers.here[rank] = token_range_of(rank, context.local_rank());
  }
  for (const int node : strided(group, context.spans_nodes() ? context.nodes() : 0)) {
    peers.sent[node] = args.pieces_sent(node);
    peers.relayed[node] = {0, args.pieces_relayed(node)};
  }
  if (culprit >= 0) call.reject(culprit);
  return group.all(culprit < 0);
}

/// Makes the state ready for the next call.
template <ThreadGroup T, Variant V>
SHUTTLE_HD void retire(const T& group, const Call<V>& call, const CommonArgs& args) {
  const Context<V>& context = call.context();
  const Routes& routes = args.routes;
  State& state = context.state();
  for (const int source : strided(group, context.ranks)) state.next_in_ring[source].write(0);
  for (const int node : strided(group, context.spans_nodes() ? context.nodes() : 0)) {
    const int own = args.pieces_sent(node);
    const int relayed = args.pieces_relayed(node);
    const bool returning = call.operation() == Operation::kCombine;
    RdmaRing<Side::kOut, V>(context, args.rdma_ring, node, returning ? relayed : own).retire();
    RdmaRing<Side::kIn, V>(context, args.rdma_ring, node, returning ? own : relayed).retire();
    state.network.next_from_node[node].write(0);
  }
  if (!is_leader(group)) return;
  if (context.spans_nodes()) state.network.next_gather_list.write(0);
  state.next_piece.write(0);
  // No ring in a window went round more often than this, on any rank.
  if (!SHUTTLE_FAULT(stale_slot_accepted)) {
    state.stamp += static_cast<std::uint64_t>(routes.summary->max_tokens) * args.split.pieces;
  }
  state.epoch = call.epoch();
}

}  // namespace shuttle::protocol::throughput
