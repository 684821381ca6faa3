#include "runtime/setup/nodes.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "backend/cuda/gpus.hpp"
#include "common/host_id.hpp"
#include "runtime/setup/settings.hpp"

namespace shuttle::runtime {
namespace {

using transport::StartupFailure;

/// The greatest length of which every run of equal neighbours is a multiple. Aligned blocks of that
/// length, or of any divisor, hold only equals.
template <typename T>
int common_run(const std::vector<T>& all) {
  int length = static_cast<int>(all.size());
  for (int i = 1; i < std::ssize(all); ++i) {
    if (all[i] != all[i - 1]) length = std::gcd(length, i);
  }
  return length;
}

/// The size of nodes that each lie in one clique, and of which some span hosts; 0 if there is none.
int ranks_per_clique(const std::vector<transport::HostId>& hosts,
                     const std::vector<transport::Clique>& cliques, int wanted) {
  if (std::ranges::count(cliques, transport::Clique{}) > 0) return 0;
  const int run = common_run(cliques);
  int size = wanted > 0 ? wanted : std::min(run, kMaxRanksPerNode);
  while (wanted == 0 && run % size != 0) --size;
  return run % size == 0 && common_run(hosts) % size != 0 ? size : 0;
}

int ranks_per_host(const std::vector<transport::HostId>& all) {
  const auto ranks_with = [&](int rank) {
    return static_cast<int>(std::ranges::count(all, all[rank]));
  };
  const int size = ranks_with(0);
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    if (ranks_with(rank) == size) continue;
    throw StartupFailure(rank,
                         concat("the nodes are unequal: its host has ", ranks_with(rank),
                                " of the ranks, but that of rank 0 has ", size,
                                "; start as many on every host, or set SHUTTLE_RANKS_PER_NODE to a "
                                "number that divides each host's"));
  }
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    const int first = rank - rank % size;
    if (all[rank] == all[first]) continue;
    throw StartupFailure(
        rank, concat("it is on another host than rank ", first,
                     "; number the ranks host by host, as torchrun and mpirun --map-by slot do"));
  }
  return size;
}

}  // namespace

Nodes find_nodes(const transport::Bootstrap& bootstrap, int wanted,
                 const std::function<std::optional<transport::Clique>()>& clique,
                 const transport::HostId& host) {
  const auto hosts = bootstrap.gather([&] { return host; });
  const int ranks = bootstrap.ranks();
  int size = std::min(wanted, ranks);
  int joined = 0;
  if (common_run(hosts) < ranks) {
    const auto cliques = bootstrap.gather([&] { return clique().value_or(transport::Clique{}); });
    joined = ranks_per_clique(hosts, cliques, size);
  }
  if (wanted == 0) size = joined > 0 ? joined : ranks_per_host(hosts);
  if (ranks % size != 0) {
    throw StartupFailure(
        0, concat(ranks, " ranks do not make equal nodes of ", size,
                  "; set ranks_per_node (SHUTTLE_RANKS_PER_NODE) to a divisor of ", ranks));
  }
  if (size > kMaxRanksPerNode || ranks / size > kMaxNodes) {
    throw StartupFailure(
        0, concat("the group is ", ranks / size, " x ", size,
                  " ranks; set ranks_per_node (SHUTTLE_RANKS_PER_NODE) so that it has at most ",
                  kMaxNodes, " nodes of at most ", kMaxRanksPerNode));
  }
  return {size, joined > 0};
}

int find_ranks_per_node(const transport::Bootstrap& bootstrap) {
  const auto all = bootstrap.gather([] { return resolve(NetworkOptions{}); });
  expect_same_network(all);
  const auto clique = [] {
    return allows_mnnvl({}) ? cuda_backend::usable_clique() : std::nullopt;
  };
  return find_nodes(bootstrap, all[0].ranks_per_node, clique).size;
}

}  // namespace shuttle::runtime
