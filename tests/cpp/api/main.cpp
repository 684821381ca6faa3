// Sets the environment that the tests need, and runs them.
#include <gtest/gtest.h>

#include <cstdlib>

#include "support/cluster.hpp"

int main(int argc, char** argv) {
  // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread so far.
  // Ranks are threads of one CUDA context, and their kernels wait for each other. Two of their
  // streams in one hardware queue would deadlock.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  // Tests make captured calls fail on purpose.
  ::setenv("SHUTTLE_EXIT_ON_GRAPH_FAULT", "0", /*replace=*/1);
  // libfabric reads these once. Outside a guest, they keep every test on loopback.
  ::setenv("FI_PROVIDER", shuttle::test::test_provider().c_str(), /*replace=*/1);
  ::setenv("FI_TCP_IFACE", "lo", /*replace=*/1);
  // NOLINTEND(concurrency-mt-unsafe)
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
