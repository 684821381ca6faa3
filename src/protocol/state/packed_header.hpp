// The header of a low-latency call. It says as much as a Header in four words, which a receiver
// compares in a few instructions.
#pragma once

#include <cstdint>

#include "protocol/base/limits.hpp"
#include "protocol/state/call_header.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol {

struct alignas(32) Brief {
  std::uint64_t terms;  // Those that the host knows, side by side.
  std::uint64_t sequence;
  std::uint64_t handle;
  std::uint64_t epoch;  // With masks a signal can come without a brief, and leave an old one.

  SHUTTLE_HD static constexpr int bits_of(Term term) {
    switch (term) {
      case Term::kOperation:
      case Term::kWireFormat:
        return 3;
      case Term::kType:
        return 2;
      case Term::kHidden:
        return 21;
      case Term::kExperts:
        return 13;
      case Term::kTopK:
        return 6;
      case Term::kMaxTokens:
        return 16;
      default:
        return 0;
    }
  }

  SHUTTLE_HD static constexpr int first_bit(Term term) {
    int bit = 0;
    for (int i = 0; i < static_cast<int>(term); ++i) bit += bits_of(static_cast<Term>(i));
    return bit;
  }

  static constexpr std::uint64_t pack(Term term, std::int64_t value) {
    return static_cast<std::uint64_t>(value) << first_bit(term);
  }

  [[nodiscard]] SHUTTLE_HD std::int64_t operator[](Term term) const {
    if (term == Term::kSequence) return static_cast<std::int64_t>(sequence);
    if (term == Term::kHandle) return static_cast<std::int64_t>(handle);
    return static_cast<std::int64_t>(terms >> first_bit(term) & ((1U << bits_of(term)) - 1));
  }
};

static_assert(Brief::first_bit(static_cast<Term>(kTerms)) <= 64);
static_assert(kMaxLowLatencyHidden < 1 << Brief::bits_of(Term::kHidden));
static_assert(kMaxExperts < 1 << Brief::bits_of(Term::kExperts));
static_assert(kMaxTopK < 1 << Brief::bits_of(Term::kTopK));
static_assert(kMaxLowLatencyTokens < 1 << Brief::bits_of(Term::kMaxTokens));

}  // namespace shuttle::protocol
