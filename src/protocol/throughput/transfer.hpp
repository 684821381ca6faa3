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

namespace shuttle::protocol {

struct Transfer {
  Header header;
  Outline outline;
  Routes routes;
  TokenRows token_rows;
  Cut cut;
  RingShape ring;
  LinkShape link;
  int batch;  // Pieces that the ring role takes in one step.

  /// The header, with what only the device knows.
  [[nodiscard]] SHUTTLE_HD Header full_header(const Context& context) const {
    const Summary& summary = *routes.summary;
    Header full = header;
    const bool fits = summary.belongs_to(context) && summary.tokens_out == routes.tokens;
    full[Term::kHandle] = fits ? static_cast<std::int64_t>(summary.id) : 0;
    full.rows_needed = summary.rows_in;
    return full;
  }
  [[nodiscard]] SHUTTLE_HD int pieces_of(int tokens) const {
    return static_cast<int>(lesser<std::int64_t>(std::int64_t{tokens} * cut.pieces, INT32_MAX));
  }
  // On the link to a node: of this rank's own tokens, and of its rail peer's.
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

/// The tokens of one source at one host.
struct Share {
  int first;   // Where they start among those that the host receives.
  int pieces;  // If they use a ring; else 0.
};

/// A rank is the *agent*, in its node, of every source on its rail: it carries that source's tokens
/// to its neighbours and collects their rows, just as it does its own.
struct Peers {
  PerPlace<Tensors> tensors;
  PerPlace<std::int32_t> rows;             // That the call uses of those.
  std::array<Share, kScratchRanks> there;  // [the source's node][the host's place]
  std::array<Share, kScratchRanks> here;   // By source, with this rank as the host.
  // The pieces on each link.
  std::array<std::int32_t, kScratchNodes> sent;
  std::array<Share, kScratchNodes> relayed;
};

/// Whether `rows` rows at `offset`, as a neighbour's header gives them, lie in its heap.
SHUTTLE_HD bool heap_holds(const Context& context, int place, std::int64_t offset,
                           std::int64_t rows, std::int64_t row_bytes) {
  const std::int64_t bytes = context.heap_bytes(place);
  return offset == kNotInHeap || (offset >= 0 && offset <= bytes && offset % kRowAlignment == 0 &&
                                  rows * row_bytes <= bytes - offset);
}

namespace detail {

/// Whether a neighbour has the rows that this rank's handle gives it.
SHUTTLE_HD bool holds_its_rows(const Context& context, const Transfer& transfer, int place,
                               const Header& theirs) {
  const std::int64_t tokens = transfer.routes.first_token(context.ranks, context.neighbour(place));
  return tokens <= theirs.rows_needed && theirs.rows_needed <= INT32_MAX &&
         tokens * transfer.cut.pieces <= INT32_MAX &&
         heap_holds(context, place, theirs.x_offset, theirs.rows_needed, transfer.cut.row_bytes);
}

}  // namespace detail

/// Fills in `peers`, unless a neighbour's header is unsound and the call fails. `sound(place)` adds
/// the caller's checks, `reach(place)` gives the addresses of its tensors, and `ringed(host,
/// agent)` says whether tokens use a ring between those two places.
template <Team T, typename Sound, typename Reach, typename Ringed>
[[nodiscard]] SHUTTLE_HD bool meet_peers(const T& team, const Call& call, const Transfer& transfer,
                                         Sound sound, Reach reach, Ringed ringed, Peers& peers) {
  const Context& context = call.context();
  const Routes& routes = transfer.routes;
  const auto share_of = [&](int source, int host) -> Share {
    const int target = context.neighbour(host);
    const int tokens =
        ringed(host, context.place_of(source)) ? routes.tokens_between(source, target) : 0;
    return {routes.first_token(source, target), transfer.pieces_of(tokens)};
  };
  int culprit = -1;
  for (const int place : share(backwards(team), context.neighbours())) {
    const Header& theirs = call.letter(context.neighbour(place)).header;
    if (detail::holds_its_rows(context, transfer, place, theirs) && sound(place)) {
      peers.tensors[place] = reach(place);
      peers.rows[place] = static_cast<std::int32_t>(theirs.rows_needed);
    } else {
      culprit = context.neighbour(place);
    }
  }
  for (const int rank : share(team, context.ranks)) {
    peers.there[rank] = share_of(context.rail_peer(context.node_of(rank)), context.place_of(rank));
    peers.here[rank] = share_of(rank, context.place());
  }
  for (const int node : share(team, context.spans_nodes() ? context.nodes() : 0)) {
    peers.sent[node] = transfer.pieces_sent(node);
    peers.relayed[node] = {0, transfer.pieces_relayed(node)};
  }
  if (culprit >= 0) call.reject(culprit);
  return team.all(culprit < 0);
}

/// Makes the state ready for the next call.
template <Team T>
SHUTTLE_HD void retire(const T& team, const Call& call, const Transfer& transfer) {
  const Context& context = call.context();
  const Routes& routes = transfer.routes;
  State& state = context.state();
  for (const int source : share(team, context.ranks)) state.next_in_ring[source].write(0);
  for (const int node : share(team, context.spans_nodes() ? context.nodes() : 0)) {
    const int own = transfer.pieces_sent(node);
    const int relayed = transfer.pieces_relayed(node);
    const bool returning = call.operation() == Operation::kCombine;
    Link<Side::kOut>(context, transfer.link, node, returning ? relayed : own).retire();
    Link<Side::kIn>(context, transfer.link, node, returning ? own : relayed).retire();
    state.network.next_from_node[node].write(0);
  }
  if (!leads(team)) return;
  if (context.spans_nodes()) state.network.next_order.write(0);
  state.next_piece.write(0);
  // No ring in a window went round more often than this, on any rank.
  if (!SHUTTLE_FAULT(stale_slot_accepted)) {
    state.stamp += static_cast<std::uint64_t>(routes.summary->most_tokens) * transfer.cut.pieces;
  }
  state.epoch = call.epoch();
}

}  // namespace shuttle::protocol
