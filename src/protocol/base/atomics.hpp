// The protocol's atomics. Every word that two threads may touch at once has one of these types. The
// type fixes its scope and ordering, so a release always pairs with an acquire.
#pragma once

#include <atomic>
#include <cstdint>

#include "protocol/base/platform.hpp"

#ifdef __CUDACC__
#include <cuda/atomic>
#endif

namespace shuttle::protocol {

#ifdef __CUDA_ARCH__
namespace order = ::cuda::std;
template <typename T>
using BlockRef = ::cuda::atomic_ref<T, ::cuda::thread_scope_block>;
template <typename T>
using RankRef = ::cuda::atomic_ref<T, ::cuda::thread_scope_device>;
inline constexpr auto kSystemScope = SHUTTLE_FAULT(device_scope_across_ranks)
                                         ? ::cuda::thread_scope_device
                                         : ::cuda::thread_scope_system;
template <typename T>
using SystemRef = ::cuda::atomic_ref<T, kSystemScope>;
#else
namespace order = ::std;
#ifdef SHUTTLE_TEST_HOOKS
template <typename T>
using SystemRef = hooks::Ref<T>;
#else
template <typename T>
using SystemRef = std::atomic_ref<T>;
#endif
template <typename T>
using BlockRef = SystemRef<T>;
template <typename T>
using RankRef = SystemRef<T>;
#endif

/// Tells another rank, or the host, that all accesses before it are complete: a system-scope
/// release store, read with acquire loads. Its value only grows, so it is never cleared and an old
/// value is never taken for a new one.
struct Signal {
  std::uint64_t word;

  SHUTTLE_HD void post(std::uint64_t value) {
    if (SHUTTLE_FAULT(signal_without_release)) {
      return SystemRef<std::uint64_t>(word).store(value, order::memory_order_relaxed);
    }
    SystemRef<std::uint64_t>(word).store(value, order::memory_order_release);
  }
  [[nodiscard]] SHUTTLE_HD std::uint64_t read() {
    return SystemRef<std::uint64_t>(word).load(order::memory_order_acquire);
  }
  [[nodiscard]] SHUTTLE_HD bool reached(std::uint64_t value) { return read() >= value; }
};

/// A word that another rank or the host may read at any time. It orders no other access.
struct RelaxedWord {
  std::uint64_t word;

  SHUTTLE_HD void write(std::uint64_t value) {
    SystemRef<std::uint64_t>(word).store(value, order::memory_order_relaxed);
  }
  [[nodiscard]] SHUTTLE_HD std::uint64_t read() {
    return SystemRef<std::uint64_t>(word).load(order::memory_order_relaxed);
  }
};

/// Posts a signal that says only that some memory has been read. The caller must have used all that
/// it loaded from there, and synchronised its warp since. On a GPU those loads have then returned,
/// and a release would only wait for the warp's unrelated stores to other ranks.
SHUTTLE_HD void post_credit(Signal& signal, std::uint64_t value) {
#ifdef __CUDA_ARCH__
  reinterpret_cast<RelaxedWord&>(signal).write(value);
#else
  signal.post(value);
#endif
}

/// A word that one rank's threads share, at device scope. Only `arrive` orders other accesses.
template <typename T>
struct Counter {
  T word;

  [[nodiscard]] SHUTTLE_HD T read() { return RankRef<T>(word).load(order::memory_order_relaxed); }
  /// Gives at least what earlier stages wrote. Unlike `read` it may be served by an SM's own cache,
  /// so thousands of warps can ask at once without queueing for one line of L2.
  [[nodiscard]] SHUTTLE_HD T read_cached() {
    return BlockRef<T>(word).load(order::memory_order_relaxed);
  }
  SHUTTLE_HD void write(T value) { RankRef<T>(word).store(value, order::memory_order_relaxed); }
  SHUTTLE_HD T add(T value) {
    return RankRef<T>(word).fetch_add(value, order::memory_order_relaxed);
  }
  SHUTTLE_HD T swap(T value) {
    return RankRef<T>(word).exchange(value, order::memory_order_relaxed);
  }
  /// Compare-and-swap. Returns what it found, which is `expected` if it wrote.
  SHUTTLE_HD T replace(T expected, T value) {
    RankRef<T>(word).compare_exchange_strong(expected, value, order::memory_order_relaxed);
    return expected;
  }
  SHUTTLE_HD void set_bits(T bits) { RankRef<T>(word).fetch_or(bits, order::memory_order_relaxed); }
  SHUTTLE_HD void clear_bits(T bits) {
    RankRef<T>(word).fetch_and(~bits, order::memory_order_relaxed);
  }
  SHUTTLE_HD void raise_to(T value) {
    T seen = read();
    while (seen < value &&
           !RankRef<T>(word).compare_exchange_weak(seen, value, order::memory_order_relaxed)) {
    }
  }
  /// Counts one arrival, with acquire and release. A later arrival sees all that earlier ones did.
  SHUTTLE_HD T arrive(T weight = 1) {
    return RankRef<T>(word).fetch_add(weight, order::memory_order_acq_rel);
  }
};

/// As a Signal, in a block's own scratch memory and for its own threads.
struct BlockSignal {
  std::int32_t word;

  SHUTTLE_HD void post(std::int32_t value) {
    BlockRef<std::int32_t>(word).store(value, order::memory_order_release);
  }
  [[nodiscard]] SHUTTLE_HD std::int32_t read() {
    return BlockRef<std::int32_t>(word).load(order::memory_order_acquire);
  }
};

/// Acquires a counter that the caller's own kernel, copy or thread raises with release order.
SHUTTLE_HD std::uint32_t load_callers_counter(const std::uint32_t& word) {
  return SystemRef<std::uint32_t>(const_cast<std::uint32_t&>(word))
      .load(order::memory_order_acquire);
}

/// Orders all of this thread's accesses before it with all after it, as every rank sees them.
SHUTTLE_HD void full_fence() {
#ifdef __CUDA_ARCH__
  ::cuda::atomic_thread_fence(order::memory_order_seq_cst, kSystemScope);
#elif defined(SHUTTLE_TEST_HOOKS)
  hooks::fence(order::memory_order_seq_cst);
#else
  std::atomic_thread_fence(order::memory_order_seq_cst);
#endif
}

/// Adds to a word in a block's own scratch memory, and returns what it held.
SHUTTLE_HD std::int32_t tally(std::int32_t& count, std::int32_t amount = 1) {
  return BlockRef<std::int32_t>(count).fetch_add(amount, order::memory_order_relaxed);
}

/// Sets a bit of such a word, and returns whether it was clear.
SHUTTLE_HD bool mark(std::uint32_t& bits, int position) {
  const std::uint32_t bit = 1U << position;
  return (BlockRef<std::uint32_t>(bits).fetch_or(bit, order::memory_order_relaxed) & bit) == 0;
}

}  // namespace shuttle::protocol
