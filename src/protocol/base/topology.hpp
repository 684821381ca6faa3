// Where a rank sits. Nodes are equal blocks of consecutive ranks. The ranks of a node are each
// other's *local peers*, and map each other's memory; a rank's *local rank* is its index among
// them. Ranks with the same local rank form a *rail*, and are each other's *rail peers*.
#pragma once

#include <array>

#include "protocol/base/fast_divisor.hpp"
#include "protocol/base/limits.hpp"
#include "protocol/base/variant.hpp"

namespace shuttle::protocol {

template <typename T>
using PerRank = std::array<T, kMaxRanks>;
template <typename T>
using PerLocalRank = std::array<T, kMaxRanksPerNode>;
template <typename T>
using PerNode = std::array<T, kMaxNodes>;
template <typename T>
using PerExpert = std::array<T, kMaxExperts>;

template <Variant V>
struct BasicTopology {
  int rank = 0;
  int ranks = 1;
  int node_size = ranks;
  bool rails = false;  // Whether the network joins only rail peers. If not, it is a full mesh.
  FastDivisor by_node_size{node_size};

  [[nodiscard]] SHUTTLE_HD bool spans_nodes() const {
    return V::kMustSpanNodes || (V::kMaySpanNodes && node_size < ranks);
  }
  [[nodiscard]] SHUTTLE_HD bool on_rails() const { return spans_nodes() && rails; }
  /// The number of ranks in a node, this one included.
  [[nodiscard]] SHUTTLE_HD int local_ranks() const { return V::kMaySpanNodes ? node_size : ranks; }
  [[nodiscard]] SHUTTLE_HD int nodes() const { return V::kMaySpanNodes ? ranks / by_node_size : 1; }

  [[nodiscard]] SHUTTLE_HD int node_of(int peer) const {
    return V::kMaySpanNodes ? peer / by_node_size : 0;
  }
  [[nodiscard]] SHUTTLE_HD int local_rank_of(int peer) const {
    return peer - rank_at(node_of(peer), 0);
  }
  [[nodiscard]] SHUTTLE_HD int rank_at(int in_node, int at_local_rank) const {
    return in_node * local_ranks() + at_local_rank;
  }
  [[nodiscard]] SHUTTLE_HD int node() const { return node_of(rank); }
  [[nodiscard]] SHUTTLE_HD int local_rank() const { return local_rank_of(rank); }
  [[nodiscard]] SHUTTLE_HD int local_peer(int at_local_rank) const {
    return rank_at(node(), at_local_rank);
  }
  [[nodiscard]] SHUTTLE_HD int rail_peer(int in_node) const {
    return rank_at(in_node, local_rank());
  }
  [[nodiscard]] SHUTTLE_HD bool same_node(int peer) const { return node_of(peer) == node(); }

  /// The rank whose RDMA buffer takes what this one sends to `target` in a low-latency call: the
  /// target itself, or on rails this rank's rail peer in the target's node.
  [[nodiscard]] SHUTTLE_HD int first_hop(int target) const {
    return on_rails() && !same_node(target) ? rail_peer(node_of(target)) : target;
  }
  /// The local rank whose RDMA buffer takes what `source` sends to this rank in a low-latency call.
  [[nodiscard]] SHUTTLE_HD int ingress_local_rank(int source) const {
    return on_rails() && !same_node(source) ? local_rank_of(source) : local_rank();
  }
  /// A number below `ranks` that is different for each (source, target) pair whose data lands in
  /// the same RDMA buffer.
  [[nodiscard]] SHUTTLE_HD int pair_index(int source, int target) const {
    const bool relayed = on_rails() && node_of(source) != node_of(target);
    return relayed ? rank_at(node_of(source), local_rank_of(target)) : source;
  }

  /// Ranks, local ranks and other nodes, each in an order that starts after this rank's own, so
  /// that the ranks do not all write to the same peer first.
  [[nodiscard]] SHUTTLE_HD int staggered(int step) const { return wrap(rank + 1 + step, ranks); }
  [[nodiscard]] SHUTTLE_HD int staggered_local_rank(int step) const {
    return wrap(local_rank() + 1 + step, local_ranks());
  }
  [[nodiscard]] SHUTTLE_HD int staggered_node(int step) const {
    return wrap(node() + 1 + step, nodes());
  }
};
using RankTopology = BasicTopology<AnyGroup>;

}  // namespace shuttle::protocol
