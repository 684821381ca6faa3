// Splits the ranks of a test into nodes, which talk over the test wire or over tcp on loopback.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <list>
#include <ostream>
#include <string>
#include <vector>

#include "shuttle/network.hpp"
#include "support/group.hpp"

namespace shuttle::test {

enum class Link : std::uint8_t {
  kSplittingWire,  // Writes, packets and the parts of a packet land in any order.
  kOrderedWire,    // Writes and packets do, but each packet lands whole.
  kLyingWire,      // It splits packets, and claims not to.
  kTcp,            // libfabric.
};

struct Cluster {
  int nodes = 1;
  int node_size = 4;
  Topology topology = Topology::kMesh;
  Link link = Link::kSplittingWire;
  bool eager = false;
  int seed = 1;
  // Of a wire, in microseconds.
  int latency = 20;
  int jitter = 200;
  int signal = 0;
  int lag = 0;
  bool ordered_signals = false;  // Whether its signals follow all earlier writes to their peer.

  [[nodiscard]] int ranks() const { return nodes * node_size; }
  /// A number for each rank: those given, over and over.
  [[nodiscard]] std::vector<int> each_rank(const std::vector<int>& pattern) const;
};

/// libfabric's provider for `Link::kTcp`: tcp, unless SHUTTLE_TEST_PROVIDER names another.
std::string test_provider();

/// As a test's name.
std::ostream& operator<<(std::ostream& stream, const Cluster& cluster);

/// Seeds from 0, with 1 to 8 ranks.
std::vector<Cluster> single_nodes(int seeds);
/// Seeds from 0, with 2 to 8 nodes of 1 to 8 ranks, both topologies and wires of any speed.
std::vector<Cluster> wired_clusters(int seeds, bool eager = false);
/// Nodes that talk over tcp, and groups of 33 ranks or more: as many as a sanitizer leaves time
/// for.
std::vector<Cluster> large_and_tcp_clusters();

/// Describes a cluster in the environment. Make it while no ranks run.
class ScopedCluster {
 public:
  explicit ScopedCluster(const Cluster& cluster);

 private:
  std::list<ScopedVariable> variables_;
};

/// A test that runs in the environment of its parameter.
class ClusterTest : public testing::TestWithParam<Cluster> {
 protected:
  void SetUp() override;

 private:
  ScopedCluster scope_{GetParam()};
};

}  // namespace shuttle::test
