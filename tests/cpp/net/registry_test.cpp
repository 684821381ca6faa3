#include "net/registry.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "net/libfabric/refusal.hpp"

namespace shuttle::test {
namespace {

using transport::PortProvider;

class Registry : public testing::Test {
 protected:
  transport::AllGather alone = [](auto mine, auto all) { std::ranges::copy(mine, all.begin()); };
  transport::Bootstrap bootstrap{0, 1, alone};
};

TEST_F(Registry, NamesEachNetworkAtItsEnumerator) {
  const auto names = transport::network_names();
  EXPECT_EQ(names[static_cast<std::size_t>(Network::kLibfabric)], "libfabric");
  EXPECT_EQ(names[static_cast<std::size_t>(Network::kNvshmem)], "nvshmem");
  EXPECT_EQ(std::ranges::count(names, ""), 0);
  EXPECT_EQ(std::ranges::count(names, "wire"), 0);
}

TEST_F(Registry, EveryPortCanBeOpenedAndDescribedOrSaysWhyNot) {
  for (const PortProvider& provider : transport::port_providers()) {
    const bool built = provider.not_built == nullptr;
    EXPECT_EQ(provider.open != nullptr, built) << provider.name;
    EXPECT_EQ(provider.describe != nullptr, built && provider.network) << provider.name;
  }
}

TEST_F(Registry, ARankOnTheCpuGetsLibfabricWithoutAWarning) {
  const transport::PortChoice choice = choose_port(bootstrap, {});
  EXPECT_EQ(choice.provider->network, Network::kLibfabric);
  EXPECT_EQ(choice.fallback_reason, "");
}

TEST_F(Registry, APortThatWasNotBuiltFailsStartUpWithItsReason) {
  const PortProvider missing{.name = "x", .title = "X", .not_built = "it lacks X; install it"};
  EXPECT_TRUE(refuses([&] { open_port(missing, bootstrap, {}); }, {"it lacks X; install it"}));
}

}  // namespace
}  // namespace shuttle::test
