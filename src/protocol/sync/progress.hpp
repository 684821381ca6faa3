// How a call that takes long shows that it still moves rows. The watchdog passes that on to the
// ranks that wait for this one, whose deadlines then start again.
#pragma once

#include <bit>
#include <cstdint>

#include "protocol/sync/call.hpp"

namespace shuttle::protocol {

/// The value of `HostStatus::progress`.
struct ProgressReport {
  std::uint32_t position;  // The low bits of the call's.
  std::uint32_t time;      // Only a change means anything.
};

/// For one thread. A short call reports nothing, since a store to the host's memory would lengthen
/// its fences.
class Progress {
 public:
  /// Call after each piece that has moved.
  template <Variant V>
  SHUTTLE_HD void note(const Call<V>& call) {
    const auto now = static_cast<std::uint32_t>(now_ticks() >> kTickBits) | 1U;
    if (last_ != 0 && now - last_ <= 2) return;
    if (last_ != 0) report(call, now);
    last_ = now;
  }

  /// For a stage that waits for nobody, and so can be slow only on a CPU.
  template <Variant V>
  SHUTTLE_HD void note_on_cpu([[maybe_unused]] const Call<V>& call) {
#ifndef __CUDA_ARCH__
    note(call);
#endif
  }

 private:
  static constexpr int kTickBits = 23;

  template <Variant V>
  SHUTTLE_COLD static void report(Call<V> call, std::uint32_t time) {
    const ProgressReport report{static_cast<std::uint32_t>(call.position()), time};
    call.context().host_status->progress.write(std::bit_cast<std::uint64_t>(report));
  }

  std::uint32_t last_ = 0;
};

}  // namespace shuttle::protocol
