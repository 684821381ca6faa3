// The calling thread's wait for work that it has launched.
#pragma once

#include <chrono>
#include <thread>

#include "protocol/base/interrupt.hpp"
#include "protocol/base/platform.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::runtime {

/// Leaves the core to its other hardware thread, which may be the rank that is awaited.
inline void relax() {
#ifdef __x86_64__
  for (int i = 0; i < 4; ++i) __builtin_ia32_pause();
#endif
}

/// The work has the deadline. The GPU is idle until the caller goes on, so this spins for as long
/// as ranks are usually apart. Once it sleeps, it calls `meanwhile` between polls.
template <typename Done, typename Meanwhile = void (*)()>
void await_on_host(Backend backend, Done done, Meanwhile meanwhile = [] {}) {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  for (auto next_look = start + 100ms; !done();) {
    const auto now = Clock::now();
    if (now - start < 2ms) {
      relax();
    } else if (now - start < 20ms) {
      std::this_thread::yield();
    } else if (now < next_look) {
      meanwhile();
      if (backend == Backend::kCpu) {
        protocol::nap(now - start);
      } else {
        std::this_thread::sleep_for(20us);
      }
    } else {
      protocol::Interruptible::poll();
      next_look = now + 20ms;
    }
  }
}

}  // namespace shuttle::runtime
