// The protocol's thread groups on a CPU: a thread is a block with one warp of size 1.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "protocol/base/interrupt.hpp"
#include "protocol/base/thread_group.hpp"

namespace shuttle::cpu {

class Thread {
 public:
  Thread(int index, int count) : index_(index), count_(count) {}

  static int thread_rank() { return 0; }
  static constexpr int size() { return 1; }
  static void sync() {}
  static bool all(bool vote) { return vote; }
  static std::uint32_t ballot(bool vote) { return vote ? 1 : 0; }
  static std::uint32_t reduce_or(std::uint32_t bits) { return bits; }
  static std::uint64_t reduce_max(std::uint64_t value) { return value; }
  static int broadcast(int value) { return value; }

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] Thread warp() const { return *this; }

 private:
  int index_;
  int count_;
};
static_assert(protocol::Block<Thread>);

/// Runs `stage` on `count` threads, the caller among them, and returns when all have ended.
template <typename Stage>
void run_on_threads(int count, Stage stage) {
#ifdef SHUTTLE_TEST_HOOKS
  hooks::run_blocks(count, [&](int index) { stage(Thread(index, count)); });
#else
  if (count == 1) return stage(Thread(0, 1));
  std::mutex mutex;
  std::condition_variable ended;
  int running = count - 1;
  std::vector<std::jthread> others;
  for (int index = 1; index < count; ++index) {
    others.emplace_back([&, index] {
      stage(Thread(index, count));
      const std::scoped_lock lock(mutex);
      if (--running == 0) ended.notify_one();
    });
  }
  stage(Thread(0, count));
  // The wait for peers may have fallen to another thread, and only this one can be interrupted.
  std::unique_lock lock(mutex);
  while (!ended.wait_for(lock, std::chrono::milliseconds(50), [&] { return running == 0; })) {
    protocol::Interruptible::poll();
  }
#endif
}

}  // namespace shuttle::cpu
