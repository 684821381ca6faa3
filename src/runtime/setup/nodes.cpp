#include "runtime/setup/nodes.hpp"

#include <algorithm>
#include <functional>

#include "common/host_id.hpp"
#include "runtime/setup/settings.hpp"

namespace shuttle::runtime {
namespace {

using transport::StartupFailure;

struct Location {
  transport::HostId host;
  bool fabric;

  [[nodiscard]] bool valid() const { return transport::are_flags(fabric); }
};

int ranks_per_host(const std::vector<Location>& all) {
  const auto ranks_with = [&](int rank) {
    return static_cast<int>(std::ranges::count(all, all[rank].host, &Location::host));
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
    if (all[rank].host == all[first].host) continue;
    throw StartupFailure(
        rank, concat("it is on another host than rank ", first,
                     "; number the ranks host by host, as torchrun and mpirun --map-by slot do"));
  }
  return size;
}

}  // namespace

int find_ranks_per_node(const transport::Bootstrap& bootstrap, int wanted, bool fabric) {
  const auto all = bootstrap.gather([&] { return Location{transport::HostId::here(), fabric}; });
  const int ranks = bootstrap.ranks();
  int size = std::min(wanted, ranks);
  if (wanted == 0) {
    const bool one_node = ranks <= kMaxRanksPerNode && std::ranges::all_of(all, &Location::fabric);
    size = one_node ? ranks : ranks_per_host(all);
  }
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
  return size;
}

int find_ranks_per_node(const transport::Bootstrap& bootstrap) {
  const auto all = bootstrap.gather([] { return resolve(NetworkOptions{}); });
  expect_same_network(all);
  return find_ranks_per_node(bootstrap, all[0].ranks_per_node, /*fabric=*/false);
}

}  // namespace shuttle::runtime
