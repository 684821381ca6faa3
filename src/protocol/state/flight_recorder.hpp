// A record of a rank's last calls, and of whom they waited for. The stages write it, since a
// graph's replay runs no host code. It lies in the rank's own memory, where a store costs no trip
// to the host, and is copied out when it is wanted.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "protocol/base/atomics.hpp"
#include "protocol/base/limits.hpp"
#include "protocol/base/thread_group.hpp"
#include "protocol/state/call_header.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol {

/// A call's kind and shape, as the host knows them.
struct alignas(8) CallRecord {
  std::int32_t tokens;
  std::int32_t hidden;
  std::int32_t experts;
  std::uint16_t topk;
  Type type;
  Operation operation;
};

class FlightRecorder {
 public:
  static constexpr int kCalls = 16;  // Of each mode.
  static constexpr int kSlots = 2 * kCalls;

  struct Entry {
    std::uint64_t epoch;  // 0 in an unused entry.
    std::uint64_t sequence;
    std::uint64_t started_ns;
    CallRecord call_record;
  };

  SHUTTLE_HD static int slot_of(Operation operation, std::uint64_t epoch) {
    return static_cast<int>(epoch % kCalls) + (is_low_latency(operation) ? kCalls : 0);
  }

  SHUTTLE_HD void write(const Entry& entry) {
    const auto words = std::bit_cast<Words>(entry);
    auto& slot = entries_[slot_of(entry.call_record.operation, entry.epoch)];
    SHUTTLE_UNROLL
    for (int i = 0; i < kEntryWords; ++i) slot[i].write(words[i]);
  }
  [[nodiscard]] Entry read(int slot) {
    Words words{};
    for (int i = 0; i < kEntryWords; ++i) words[i] = entries_[slot][i].read();
    return std::bit_cast<Entry>(words);
  }

  /// A wait carries its call's epoch, so a call that waits for nobody has nothing to clear.
  SHUTTLE_HD void write_wait(Operation operation, std::uint64_t epoch, int peer,
                             std::uint64_t nanoseconds) {
    waits_[peer][slot_of(operation, epoch)].write(epoch << kWaitBits |
                                                  nanoseconds / 1000 % (1ULL << kWaitBits));
  }
  [[nodiscard]] std::uint64_t microseconds_waited(const Entry& entry, int peer) {
    const std::uint64_t word =
        waits_[peer][slot_of(entry.call_record.operation, entry.epoch)].read();
    const std::uint64_t waited = word ^ entry.epoch << kWaitBits;
    return waited >> kWaitBits == 0 ? waited : 0;
  }

  SHUTTLE_HD void copy_to(FlightRecorder& copy, int ranks) {
    for (const int slot : range(kSlots)) {
      for (const int i : range(kEntryWords)) copy.entries_[slot][i].write(entries_[slot][i].read());
      for (const int peer : range(ranks)) copy.waits_[peer][slot].write(waits_[peer][slot].read());
    }
  }

 private:
  static constexpr int kEntryWords = sizeof(Entry) / sizeof(std::uint64_t);
  static constexpr unsigned kWaitBits = 34;  // Over four hours.
  using Words = std::array<std::uint64_t, kEntryWords>;

  std::array<std::array<RelaxedWord, kEntryWords>, kSlots> entries_;
  std::array<std::array<RelaxedWord, kSlots>, kMaxRanks> waits_;
};

}  // namespace shuttle::protocol
