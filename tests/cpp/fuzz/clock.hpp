// Damage often ends in a timeout, which real time would make too slow to fuzz. So the linker sends
// the library's clock, polls, yields and sleeps here.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace shuttle::test::fuzz {

enum class Pace : std::uint8_t {
  kStill,    // Only `skip_time` moves the clock.
  kHurried,  // It runs, and a poll that finds nothing skips the rest of its wait.
};

/// Set it while no rank runs.
void set_pace(Pace pace);
void skip_time(std::chrono::nanoseconds time);
/// What this thread does from now on when a stage backs off.
void on_back_off(std::function<void()> action);

}  // namespace shuttle::test::fuzz
