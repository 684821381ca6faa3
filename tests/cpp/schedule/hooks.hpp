// What the library calls in place of atomics, clocks, threads and copies. Each hook is a
// point at which the scheduler may switch to another block.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

namespace shuttle::test::schedule {

void step();
std::uint64_t now_ns();
/// Sleeps until a word changes that this block has polled, or until time passes.
void back_off(std::uint64_t polls);
/// Returns when `stage(block)` has ended for every block.
void run_blocks(int count, const std::function<void(int)>& stage);

// Copies that land at later steps, in parts and in any order.

/// An ordinary store. It has read its source on return, and lands by the block's next release.
void store(void* to, const void* from, std::size_t bytes);
/// The same, but a release does not wait for it.
void tma_store(void* to, const void* from, std::size_t bytes);
/// A TMA copy, which reads its source only as it lands.
void tma_copy(void* to, const void* from, std::size_t bytes);
void flush();

void fence(std::memory_order order);
void note_load(const void* word);
void note_change(const void* word);

/// Stands in for std::atomic_ref.
template <typename T>
class Ref {
 public:
  explicit Ref(T& word) : word_(&word) {}

  [[nodiscard]] T load(std::memory_order /*order*/) const {
    step();
    const T value = *word_;
    note_load(word_);
    step();
    return value;
  }

  // NOLINTBEGIN(modernize-use-nodiscard): as in the original.
  void store(T value, std::memory_order order) const { exchange(value, order); }
  T exchange(T value, std::memory_order order) const {
    return update(order, [&](T /*old*/) { return value; });
  }
  T fetch_add(T value, std::memory_order order) const {
    return update(order, [&](T old) { return old + value; });
  }
  T fetch_or(T bits, std::memory_order order) const {
    return update(order, [&](T old) { return old | bits; });
  }
  T fetch_and(T bits, std::memory_order order) const {
    return update(order, [&](T old) { return old & bits; });
  }
  bool compare_exchange_strong(T& expected, T value, std::memory_order order) const {
    const T found = update(order, [&](T old) { return old == expected ? value : old; });
    return std::exchange(expected, found) == found;
  }
  bool compare_exchange_weak(T& expected, T value, std::memory_order order) const {
    return compare_exchange_strong(expected, value, order);
  }
  // NOLINTEND(modernize-use-nodiscard)

 private:
  template <typename Next>
  [[nodiscard]] T update(std::memory_order order, Next next) const {
    fence(order);
    const T old = std::exchange(*word_, next(*word_));
    if (*word_ != old) note_change(word_);
    step();
    return old;
  }

  T* word_;
};

}  // namespace shuttle::test::schedule
