// The heap's allocator, through the public API.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <thread>

#include "support/calls.hpp"
#include "support/group.hpp"
#include "support/random.hpp"

namespace shuttle::test {
namespace {

constexpr std::size_t kHeapBytes = 4 * kMiB;

void with_heap(std::size_t bytes, const std::function<void(Communicator&)>& body) {
  run_ranks(1, [&](Rank& rank) { body(rank.communicator()); }, test_options(bytes));
}

TEST(Heap, GivesOutAllOfItselfAndThenOrdinaryMemory) {
  with_heap(kHeapBytes, [](Communicator& communicator) {
    EXPECT_EQ(communicator.allocate_in_heap(kHeapBytes + 1), nullptr);
    EXPECT_EQ(communicator.allocate_in_heap(SIZE_MAX), nullptr);
    const auto whole = communicator.allocate(kHeapBytes);
    EXPECT_TRUE(communicator.in_heap(whole.get(), kHeapBytes));
    EXPECT_FALSE(communicator.in_heap(static_cast<std::byte*>(whole.get()) + 1, kHeapBytes));
    EXPECT_EQ(communicator.allocate_in_heap(1), nullptr);
    const auto ordinary = communicator.allocate(1);
    EXPECT_NE(ordinary, nullptr);
    EXPECT_FALSE(communicator.in_heap(ordinary.get(), 1));
  });
}

TEST(Heap, MayBeEmpty) {
  with_heap(0, [](Communicator& communicator) {
    EXPECT_EQ(communicator.heap_bytes(), 0U);
    EXPECT_EQ(communicator.allocate_in_heap(0), nullptr);
    EXPECT_NE(communicator.allocate(0), nullptr);
  });
}

TEST(Heap, RefusesASizeThatWouldWrap) {
  with_heap(kHeapBytes, [](Communicator& communicator) {
    expect_error({ErrorCode::kSystem, 0, {"allocate 18446744073709551615 bytes"}},
                 [&] { std::ignore = communicator.allocate(SIZE_MAX); });
  });
}

TEST(Heap, ReusesAReleasedBlock) {
  with_heap(kHeapBytes, [](Communicator& communicator) {
    auto first = communicator.allocate_in_heap(kMiB);
    const auto second = communicator.allocate_in_heap(kMiB);
    const void* address = first.get();
    first.reset();
    // The hole fits best, which keeps the larger block at the end whole.
    const auto again = communicator.allocate_in_heap(kMiB);
    EXPECT_EQ(again.get(), address);
    EXPECT_NE(communicator.allocate_in_heap(2 * kMiB), nullptr);
  });
}

TEST(Heap, JoinsBlocksReleasedInAnyOrder) {
  with_heap(kHeapBytes, [](Communicator& communicator) {
    std::array order{0, 1, 2, 3};
    for (bool more = true; more; more = std::ranges::next_permutation(order).found) {
      std::array<std::shared_ptr<void>, order.size()> quarters;
      for (auto& quarter : quarters) quarter = communicator.allocate_in_heap(kHeapBytes / 4);
      for (const int next : order) {
        ASSERT_EQ(communicator.allocate_in_heap(kHeapBytes), nullptr);
        quarters[next].reset();
      }
      ASSERT_NE(communicator.allocate_in_heap(kHeapBytes), nullptr);
    }
  });
}

/// Allocates and releases at random. A block that overlapped another would lose its marks.
void churn(Communicator& communicator, const Device& device, int seed) {
  SCOPED_TRACE("seed " + std::to_string(seed));
  Random random(seed);
  std::array<std::pair<std::shared_ptr<void>, Bytes>, 8> live;
  for (int iteration = 0; iteration < 200; ++iteration) {
    auto& [block, marks] = live[random.bits() % live.size()];
    if (block) {
      ASSERT_TRUE(device.download(block.get(), marks.size()) == marks);
    }
    marks = Bytes(random.between(0, 5000), static_cast<std::byte>(random.bits()));
    block = communicator.allocate_in_heap(marks.size());
    ASSERT_NE(block, nullptr);
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(block.get()) % kRowAlignment, 0U);
    device.upload(block.get(), marks);
  }
}

TEST(Heap, KeepsBlocksApartUnderSeveralThreads) {
  with_heap(kHeapBytes, [](Communicator& communicator) {
    const Device device;
    std::vector<std::jthread> threads(3);
    int seed = 0;
    for (auto& thread : threads) {
      thread = std::jthread(churn, std::ref(communicator), std::cref(device), seed++);
    }
    threads.clear();
    EXPECT_NE(communicator.allocate_in_heap(kHeapBytes), nullptr);
  });
}

TEST(Heap, CanBeLeftToTheFirstCall) {
  Options options = test_options(kHeapBytes);
  options.defer_heap = true;
  const RoundCase reference({.tokens = {6, 0, 70}});
  const auto body = [&](Rank& rank) {
    for (const bool made : {false, true}) {
      EXPECT_EQ(rank.communicator().heap_bytes(), made ? kHeapBytes : 0);
      Round round = Round::prepare(rank, reference, Place::kHeap);
      EXPECT_EQ(rank.communicator().in_heap(round.dispatch.output.x, 1), made);
      round.run_and_verify();
    }
  };
  run_ranks(3, body, options);
}

TEST(Heap, ABlockOutlivesItsCommunicator) {
  const Options options = test_options();
  run_unconnected(2, [&](Rank& rank) {
    const Bytes marks(1000, static_cast<std::byte>(rank.index() + 1));
    std::shared_ptr<void> block;
    {
      Communicator communicator(rank.index(), 2, rank.all_gather(), options);
      block = communicator.allocate_in_heap(marks.size());
      rank.device().upload(block.get(), marks);
    }
    rank.barrier();
    EXPECT_TRUE(rank.device().download(block.get(), marks.size()) == marks);
  });
}

}  // namespace
}  // namespace shuttle::test
