#include "memory/gpu_share.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace shuttle::test {
namespace {

struct GpuUser {
  int device;
  int process;
  double mps_percent;
};

int competing_with_first(const std::vector<GpuUser>& all) {
  return transport::ranks_on_same_sms(all, all[0]);
}

TEST(GpuShare, RanksDivideAGpuUnlessTheirSharesFitIt) {
  EXPECT_EQ(competing_with_first({{0, 0, 100}, {1, 1, 100}}), 1);
  EXPECT_EQ(competing_with_first({{0, 0, 100}, {0, 1, 100}, {1, 2, 100}}), 2);
  EXPECT_EQ(competing_with_first({{0, 0, 50}, {0, 1, 50}, {1, 2, 100}}), 1);
  EXPECT_EQ(competing_with_first({{0, 0, 50}, {0, 1, 51}}), 2);
  EXPECT_EQ(competing_with_first({{0, 0, 33.334}, {0, 1, 33.334}, {0, 2, 33.334}}), 1);
  EXPECT_EQ(competing_with_first({{0, 0, 50}, {0, 1, 0}}), 2);  // That sets no limit.
}

TEST(GpuShare, ThreadsDivideTheShareOfTheirProcess) {
  EXPECT_EQ(competing_with_first({{0, 0, 100}, {0, 0, 100}, {0, 0, 100}}), 3);
  EXPECT_EQ(competing_with_first({{0, 0, 50}, {0, 0, 50}, {0, 1, 50}}), 2);
}

}  // namespace
}  // namespace shuttle::test
