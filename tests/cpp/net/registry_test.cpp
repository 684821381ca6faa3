#include "net/registry.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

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
  std::optional<Network> started;
  const auto start = [&](const PortProvider& provider, const auto&) { started = provider.network; };
  EXPECT_EQ(start_default_port(bootstrap, {}, start), "");
  EXPECT_EQ(started, Network::kLibfabric);
}

TEST_F(Registry, APortThatWasNotBuiltFailsStartUpWithItsReason) {
  const PortProvider missing{.name = "x", .title = "X", .not_built = "it lacks X; install it"};
  EXPECT_TRUE(refuses([&] { open_port(missing, bootstrap, {}); }, {"it lacks X; install it"}));
}

/// A port that suits every rank, and the fallback.
class DefaultPort : public Registry {
 protected:
  enum class Start : std::uint8_t { kWorks, kFails, kLacksDeadlines, kHangs };

  std::string start(Start preferred, Start fallback) {
    const std::array providers{
        PortProvider{.name = "a", .title = "A", .suits = [](const auto&) { return true; }},
        PortProvider{.name = "b", .title = "B"}};
    const auto start_one = [&](const PortProvider& provider, const transport::PortRequest& asked) {
      tried += provider.name;
      const Start how = &provider == providers.data() ? preferred : fallback;
      if (how == Start::kFails) throw transport::StartupFailure(0, concat(provider.name, " broke"));
      if (how == Start::kHangs) throw transport::PortHung(0, "it hung");
      if (how == Start::kLacksDeadlines && asked.needs_deadlines)
        throw transport::StartupFailure(0, "it cannot poll");
    };
    return start_default_port(bootstrap, {}, start_one, providers);
  }

  std::string tried;
};

TEST_F(DefaultPort, IsThePreferredOneIfThatStarts) {
  EXPECT_EQ(start(Start::kWorks, Start::kWorks), "");
  EXPECT_EQ(tried, "a");
}

TEST_F(DefaultPort, IsTheFallbackAfterAFailedStartAndSaysWhy) {
  EXPECT_EQ(start(Start::kFails, Start::kWorks), "not A: rank 0: a broke");
  EXPECT_EQ(tried, "ab");
}

TEST_F(DefaultPort, GivesBothReasonsIfBothFail) {
  EXPECT_TRUE(refuses([&] { start(Start::kFails, Start::kFails); }, {"a broke", "b broke"}));
  EXPECT_EQ(tried, "ab");
}

TEST_F(DefaultPort, IsNeverOneWithoutDeadlines) {
  EXPECT_EQ(start(Start::kLacksDeadlines, Start::kWorks), "not A: rank 0: it cannot poll");
  EXPECT_EQ(std::exchange(tried, ""), "ab");
  EXPECT_TRUE(refuses([&] { start(Start::kLacksDeadlines, Start::kFails); },
                      {"it cannot poll", "b broke"}));
  EXPECT_EQ(tried, "ab");
}

TEST_F(DefaultPort, IsNoneAfterAStartThatNeverEnded) {
  EXPECT_TRUE(refuses([&] { start(Start::kHangs, Start::kWorks); }, {"it hung"}));
  EXPECT_EQ(tried, "a");
}

}  // namespace
}  // namespace shuttle::test
