// The wrappers that the linker puts in place of the clock, `poll`, `sched_yield` and `nanosleep`.
#include "fuzz/clock.hpp"

#include <poll.h>

#include <algorithm>
#include <atomic>
#include <ctime>
#include <utility>

namespace shuttle::test::fuzz {
namespace {

using Instant = std::chrono::steady_clock::time_point;

std::atomic<Pace> current_pace = Pace::kHurried;
std::atomic<std::int64_t> skipped_nanos = 0;
thread_local std::function<void()> back_off_action;

}  // namespace

void set_pace(Pace pace) { current_pace = pace; }
void skip_time(std::chrono::nanoseconds time) { skipped_nanos += time.count(); }
void on_back_off(std::function<void()> action) { back_off_action = std::move(action); }

Instant real_now() asm("__real__ZNSt6chrono3_V212steady_clock3nowEv");
Instant wrap_now() asm("__wrap__ZNSt6chrono3_V212steady_clock3nowEv");
Instant wrap_now() {
  const Instant start = current_pace == Pace::kStill ? Instant(std::chrono::hours(1)) : real_now();
  return start + std::chrono::nanoseconds(skipped_nanos);
}

int real_poll(pollfd* watched, nfds_t count, int millis) asm("__real_poll");
int wrap_poll(pollfd* watched, nfds_t count, int millis) asm("__wrap_poll");
int wrap_poll(pollfd* watched, nfds_t count, int millis) {
  const int ready = real_poll(watched, count, std::min(millis, 1));
  if (ready == 0) skip_time(std::chrono::milliseconds(millis));
  return ready;
}

int real_yield() asm("__real_sched_yield");
int wrap_yield() asm("__wrap_sched_yield");
int wrap_yield() {
  if (!back_off_action) return real_yield();
  back_off_action();
  return 0;
}

int real_sleep(const timespec* time, timespec* rest) asm("__real_nanosleep");
int wrap_sleep(const timespec* time, timespec* rest) asm("__wrap_nanosleep");
int wrap_sleep(const timespec* time, timespec* rest) {
  return back_off_action ? wrap_yield() : real_sleep(time, rest);
}

}  // namespace shuttle::test::fuzz
