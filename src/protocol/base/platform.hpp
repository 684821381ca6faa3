// The few operations that differ between a GPU thread and a CPU thread. Everything else in this
// folder is written once, for both.
#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdint>
#include <thread>
#include <type_traits>

#ifdef __CUDACC__
#define SHUTTLE_HD __host__ __device__ __forceinline__
#define SHUTTLE_COLD __host__ __device__ inline __noinline__
#else
#define SHUTTLE_HD inline
#define SHUTTLE_COLD [[gnu::cold]] inline
#endif

#ifdef __CUDA_ARCH__
#define SHUTTLE_UNROLL _Pragma("unroll")
#define SHUTTLE_NO_UNROLL _Pragma("unroll 1")
#else
#define SHUTTLE_UNROLL
#define SHUTTLE_NO_UNROLL
#endif

// A test may name a header that defines `shuttle::hooks`. The host's atomics, clock, threads and
// copies then go through it.
#ifdef SHUTTLE_TEST_HOOKS
#include SHUTTLE_TEST_HOOKS
#endif

// SHUTTLE_FAULT(name) marks a mistake that the tests must catch. Only a test's header can make it
// true, so read the code as if it were false.
#ifdef SHUTTLE_TEST_FAULTS
#include SHUTTLE_TEST_FAULTS
#else
#define SHUTTLE_FAULT(name) (::std::false_type::value)
#endif

namespace shuttle::protocol {

inline constexpr int kVectorBytes = 16;  // The widest access of one thread.

// By value, unlike std::min and std::max: device code cannot refer to a host constant.
template <typename T>
SHUTTLE_HD constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
SHUTTLE_HD constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
SHUTTLE_HD constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
SHUTTLE_HD constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// `index` modulo `count`, for an index below twice the count.
SHUTTLE_HD constexpr int wrap(int index, int count) {
  return index < count ? index : index - count;
}

SHUTTLE_HD int popcount(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return std::popcount(bits);
#endif
}

/// How many of `bits` lie below `position`.
SHUTTLE_HD int popcount_below(std::uint32_t bits, int position) {
  return popcount(bits & ((1U << position) - 1));
}

SHUTTLE_HD int lowest_bit(std::uint32_t bits) { return popcount((bits & (0 - bits)) - 1); }

/// How many bits it takes to number `count` things.
SHUTTLE_HD int bits_for(int count) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(max(count, 1) - 1);
#else
  return std::bit_width(static_cast<unsigned>(max(count, 1) - 1));
#endif
}

SHUTTLE_HD std::uint64_t now_ns() {
#ifdef __CUDA_ARCH__
  std::uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
#elif defined(SHUTTLE_TEST_HOOKS)
  return hooks::now_ns();
#else
  const auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time).count();
#endif
}

/// Asks the cache that all SMs share for a line. It has no effect on what any load sees.
SHUTTLE_HD void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

/// Keeps a GPU's compilers from unrolling the loop that counts with `index`. Most loops here run
/// once or twice, and computing the trip count for an unrolled loop would take longer than that.
template <typename I>
SHUTTLE_HD void keep_rolled([[maybe_unused]] I& index) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(I) == 4) asm volatile(".pragma \"nounroll\";" : "+r"(index));
#endif
}

/// GPU cycles, or nanoseconds on the CPU.
SHUTTLE_HD std::int64_t now_ticks() {
#ifdef __CUDA_ARCH__
  return clock64();
#else
  return static_cast<std::int64_t>(now_ns());
#endif
}

/// Programmatic dependent launch (PDL): a kernel that is launched with it must call this before it
/// touches any memory but its own scratch. The stream's earlier work is then complete and visible.
SHUTTLE_HD void pdl_wait() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the stream's next kernel become resident, if it was launched with PDL. It still waits for
/// this one's end before it touches memory. A block that may yet wait for a peer must not call
/// this: the next kernel could take the SMs that a rank on the same GPU needs.
SHUTTLE_HD void pdl_launch_dependents() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// A host thread's sleep between two polls. Each wake-up takes a core from the ranks that still
/// work, so the sleep is a fixed fraction of the wait so far. The upper bound keeps the reaction to
/// an abort prompt.
inline void nap(std::chrono::nanoseconds waited) {
  using namespace std::chrono_literals;
  std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(waited / 32, 50us, 1ms));
}

inline constexpr std::uint32_t kPollsBeforeSleep = 2048;  // On the CPU.

/// Backs off after `polls` failed polls in a row. A CPU rank must give up its core: the rank that
/// it waits for may need it.
SHUTTLE_HD void back_off(std::uint64_t polls) {
#ifdef __CUDA_ARCH__
  if (polls > 16) __nanosleep(100);
#elif defined(SHUTTLE_TEST_HOOKS)
  hooks::back_off(polls);
#else
  if (polls > kPollsBeforeSleep) {
    constexpr std::chrono::microseconds kUsualNap{200};  // With the system's own delay.
    nap(kUsualNap * static_cast<std::int64_t>(polls - kPollsBeforeSleep));
  } else if (polls > 16) {
    std::this_thread::yield();
  }
#endif
}

}  // namespace shuttle::protocol
