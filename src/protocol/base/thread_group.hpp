// Threads, as the protocol sees them. A back end runs a stage on several blocks, and a block is
// made of warps. On a GPU these are CUDA's blocks and warps. On the CPU each thread is a block with
// one warp of size 1, so the same strided loops cover every index.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>

#include "protocol/base/platform.hpp"

namespace shuttle::protocol {

/// Threads that split a loop between them.
template <typename T>
concept ThreadSet = requires(const T threads) {
  { threads.thread_rank() } -> std::same_as<int>;
  { threads.size() } -> std::same_as<int>;
};

/// Threads that can synchronise, as a cooperative group does. Both calls are barriers that order
/// the threads' memory accesses.
template <typename T>
concept ThreadGroup = ThreadSet<T> && requires(const T group) {
  group.sync();
  { group.all(true) } -> std::same_as<bool>;
};

/// A group of at most 32 threads that moves rows together. `broadcast` gives all the value of
/// thread 0, `reduce_or` the bits that any thread has, and `reduce_max` the largest value.
template <typename T>
concept Warp = ThreadGroup<T> && requires(const T warp) {
  { warp.ballot(true) } -> std::same_as<std::uint32_t>;
  { warp.broadcast(0) } -> std::same_as<int>;
  { warp.reduce_or(0U) } -> std::same_as<std::uint32_t>;
  { warp.reduce_max(std::uint64_t{0}) } -> std::same_as<std::uint64_t>;
};

/// One of the `count()` blocks that run a stage. They need not all be resident at the same time.
template <typename T>
concept Block = ThreadGroup<T> && requires(const T block) {
  { block.index() } -> std::same_as<int>;
  { block.count() } -> std::same_as<int>;
  { block.warp() } -> Warp;
};

template <ThreadSet C>
SHUTTLE_HD bool is_leader(const C& threads) {
  return threads.thread_rank() == 0;
}

/// This thread's warp, among those of its block.
template <Block B>
SHUTTLE_HD int warp_in_block(const B& block) {
  return static_cast<int>(static_cast<unsigned>(block.thread_rank()) / block.warp().size());
}

template <Block B>
SHUTTLE_HD int warps_in_block(const B& block) {
  return block.size() / block.warp().size();
}

/// This thread's warp, among those of all blocks. Consecutive indices are in different blocks, so
/// that a small amount of work is spread over all of them.
template <Block B>
SHUTTLE_HD int warp_index(const B& block) {
  return warp_in_block(block) * block.count() + block.index();
}

template <Block B>
SHUTTLE_HD int warp_count(const B& block) {
  return warps_in_block(block) * block.count();
}

/// The same threads, numbered in another order. Short loops over different orders run on different
/// warps, so that their loads overlap.
struct Reordered {
  int index;
  int count;

  [[nodiscard]] SHUTTLE_HD int thread_rank() const { return index; }
  [[nodiscard]] SHUTTLE_HD int size() const { return count; }
};

template <ThreadSet C>
SHUTTLE_HD Reordered backwards(const C& threads) {
  return {threads.size() - 1 - threads.thread_rank(), threads.size()};
}

template <Block B>
SHUTTLE_HD Reordered from_second_warp(const B& block) {
  return {wrap(block.thread_rank() + block.size() - block.warp().size(), block.size()),
          block.size()};
}

/// The threads outside the middle half get no iteration of any loop.
template <ThreadSet C>
SHUTTLE_HD Reordered middle_half(const C& threads) {
  constexpr int kBeyondAll = 1 << 30;
  const int index = threads.thread_rank() - threads.size() / 4;
  const int count = ceil_div(threads.size(), 2);
  return {index >= 0 && index < count ? index : kBeyondAll, count};
}

/// One thread, as a ThreadSet: for loops that are serial but should still overlap their loads.
struct SingleThread {
  [[nodiscard]] SHUTTLE_HD static int thread_rank() { return 0; }
  [[nodiscard]] SHUTTLE_HD static int size() { return 1; }
};

/// All threads of all blocks.
struct Grid {
  int thread;
  int threads;

  template <Block B>
  SHUTTLE_HD explicit Grid(const B& block)
      : thread(block.index() * block.size() + block.thread_rank()),
        threads(block.count() * block.size()) {}
  [[nodiscard]] SHUTTLE_HD int thread_rank() const { return thread; }
  [[nodiscard]] SHUTTLE_HD int size() const { return threads; }
};

/// The indices below `last`, from `next` on, `step` apart. It is its own iterator.
template <std::integral I>
struct Stride {
  I next;
  I last;
  I step;

  [[nodiscard]] SHUTTLE_HD Stride begin() const { return *this; }
  [[nodiscard]] SHUTTLE_HD I end() const { return last; }
  SHUTTLE_HD I operator*() {
    keep_rolled(next);
    return next;
  }
  SHUTTLE_HD void operator++() { next += step; }
  SHUTTLE_HD bool operator!=(I bound) const { return next < bound; }
};

/// All the indices below `count`, for one thread.
SHUTTLE_HD Stride<int> range(int count) { return {0, count, 1}; }

/// This thread's part of the indices below `count`, as in a grid-stride loop.
template <ThreadSet C, std::integral I>
SHUTTLE_HD Stride<I> strided(const C& threads, I count) {
  return {static_cast<I>(threads.thread_rank()), count, static_cast<I>(threads.size())};
}

/// Calls `use(i, load(i))` for this thread's part of the indices. Several loads are issued before
/// the first use, so that their latencies overlap; a compiler may not hoist a load over a store by
/// itself.
template <int kDepth = 4, ThreadSet C, std::integral I, typename Load, typename Use>
SHUTTLE_HD void pipeline(const C& threads, I count, Load load, Use use) {
  const auto step = static_cast<I>(threads.size());
  for (auto first = static_cast<I>(threads.thread_rank()); first < count; first += kDepth * step) {
    std::array<decltype(load(first)), kDepth> values{};
    SHUTTLE_UNROLL
    for (int k = 0; k < kDepth; ++k) {
      if (first + k * step < count) values[k] = load(first + k * step);
    }
    SHUTTLE_UNROLL
    for (int k = 0; k < kDepth; ++k) {
      if (first + k * step < count) use(first + k * step, values[k]);
    }
  }
}

/// Calls `keep(index, i)` for each i below `count` that is `wanted`, with `index` counting up from
/// 0 in the order of i. Returns how many there are.
template <Warp W, typename Wanted, typename Keep>
SHUTTLE_HD int compact(const W& warp, int count, Wanted wanted, Keep keep) {
  int kept = 0;
  warp.sync();  // Nobody still reads the list that this overwrites.
  for (const int first : Stride<int>{0, count, warp.size()}) {
    const int i = first + warp.thread_rank();
    const bool mine = i < count && wanted(i);
    const std::uint32_t votes = warp.ballot(mine);
    warp.sync();  // `keep` may overwrite what another thread has read; a vote orders no memory.
    if (mine) keep(kept + popcount_below(votes, warp.thread_rank()), i);
    kept += popcount(votes);
  }
  warp.sync();
  return kept;
}

/// The first i below `count` that is `wanted`, or -1 if there is none.
template <Warp W, typename Wanted>
SHUTTLE_HD int find_first(const W& warp, int count, Wanted wanted) {
  for (const int first : Stride<int>{0, count, warp.size()}) {
    const int i = first + warp.thread_rank();
    const std::uint32_t votes = warp.ballot(i < count && wanted(i));
    if (votes != 0) return first + lowest_bit(votes);
  }
  return -1;
}

/// The first i below `count` whose signal is not `ready`, or -1 if all are.
template <Warp W, typename Ready>
SHUTTLE_HD int first_unready(const W& warp, int count, Ready ready) {
  const int unready = find_first(warp, count, [&](int i) { return !ready(i); });
  warp.sync();  // What one thread acquired now holds for the whole warp.
  return unready;
}

}  // namespace shuttle::protocol
