// The clusters that tests run on, and the variables that describe them.
#include "support/cluster.hpp"

#include <array>
#include <cstdlib>
#include <string>

#include "support/random.hpp"

namespace shuttle::test {

std::vector<int> Cluster::each_rank(const std::vector<int>& pattern) const {
  std::vector<int> numbers(ranks());
  for (int rank = 0; rank < ranks(); ++rank) numbers[rank] = pattern[rank % pattern.size()];
  return numbers;
}

std::string test_provider() {
  const char* named = std::getenv("SHUTTLE_TEST_PROVIDER");  // NOLINT(concurrency-mt-unsafe)
  return named != nullptr ? named : "tcp";
}

std::ostream& operator<<(std::ostream& stream, const Cluster& cluster) {
  constexpr std::array kLinks{"_splitting", "_ordered", "_lying", "_tcp"};
  stream << cluster.nodes << 'x' << cluster.node_size;
  if (cluster.nodes > 1) {
    stream << (cluster.topology == Topology::kRails ? "_rails" : "_mesh")
           << kLinks[static_cast<int>(cluster.link)] << (cluster.eager ? "_eager" : "")
           << (cluster.ordered_signals ? "_ordered_signals" : "");
  }
  return stream << "_seed" << cluster.seed;
}

std::vector<Cluster> single_nodes(int seeds) {
  std::vector<Cluster> clusters(seeds);
  for (int seed = 0; seed < seeds; ++seed)
    clusters[seed] = {.node_size = 1 + seed % 8, .seed = seed};
  return clusters;
}

std::vector<Cluster> wired_clusters(int seeds, bool eager) {
  // Nodes, and their size. There is an odd number of these, so each meets both topologies.
  constexpr std::array<std::array<int, 2>, 11> kShapes{
      {{3, 2}, {2, 3}, {2, 1}, {2, 4}, {8, 1}, {4, 2}, {2, 8}, {5, 3}, {7, 1}, {6, 2}, {2, 2}}};
  std::vector<Cluster> clusters;
  for (int seed = 0; seed < seeds; ++seed) {
    Random random(seed);
    const auto [nodes, node_size] = kShapes[seed % kShapes.size()];
    clusters.push_back({.nodes = nodes,
                        .node_size = node_size,
                        .topology = seed % 2 == 0 ? Topology::kMesh : Topology::kRails,
                        .link = eager ? Link::kOrderedWire : Link::kSplittingWire,
                        .eager = eager,
                        .seed = seed,
                        .latency = random.pick({0, 20}),
                        .jitter = random.pick({20, 200, 1000}),
                        .signal = random.pick({0, 0, 300}),
                        .ordered_signals = seed % 3 == 2});
  }
  return clusters;
}

std::vector<Cluster> large_and_tcp_clusters() {
  using enum Topology;
  std::vector<Cluster> all{
      {.node_size = 33, .seed = 33},
      {.nodes = 2, .node_size = 1, .link = Link::kTcp, .seed = 39},
      {.nodes = 2, .node_size = 2, .link = Link::kTcp, .seed = 40},
      {.nodes = 3, .node_size = 2, .topology = kRails, .link = Link::kTcp, .seed = 41}};
  if (!kThreadSanitizer) all.push_back({.node_size = kMaxRanksPerNode, .seed = 72});
  if (kSanitized) return all;
  all.insert(all.end(), {{.nodes = 8, .node_size = 8, .seed = 64},
                         {.nodes = 8, .node_size = 8, .topology = kRails, .seed = 65}});
  return all;
}

ScopedCluster::ScopedCluster(const Cluster& cluster) {
  using std::to_string;
  if (cluster.nodes == 1) return;
  std::string wire = "seed=" + to_string(cluster.seed) + ",latency=" + to_string(cluster.latency) +
                     ",jitter=" + to_string(cluster.jitter) +
                     ",signal=" + to_string(cluster.signal) + ",lag=" + to_string(cluster.lag);
  if (cluster.link != Link::kOrderedWire) wire += ",split=1";
  if (cluster.link == Link::kLyingWire) wire += ",lie=1";
  if (cluster.ordered_signals) wire += ",ordered=1";
  variables_.emplace_back("SHUTTLE_WIRE", wire.c_str());
  variables_.emplace_back("SHUTTLE_NETWORK", cluster.link == Link::kTcp ? "libfabric" : "wire");
  variables_.emplace_back("SHUTTLE_RANKS_PER_NODE", to_string(cluster.node_size).c_str());
  variables_.emplace_back("SHUTTLE_TOPOLOGY",
                          cluster.topology == Topology::kRails ? "rails" : "mesh");
  variables_.emplace_back("SHUTTLE_EAGER", cluster.eager ? "1" : "0");
}

void ClusterTest::SetUp() {
  if (on_gpu() && GetParam().ranks() > 8) GTEST_SKIP() << kTooFewQueues;
  if (kThreadSanitizer && GetParam().link == Link::kTcp && GetParam().ranks() > 2) {
    GTEST_SKIP() << "libfabric is slow to set up its buffers under ThreadSanitizer";
  }
}

}  // namespace shuttle::test
