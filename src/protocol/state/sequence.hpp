// The sequence word, by which ranks check that they are at the same call. Its low bits count the
// collective calls so far, refused ones included. Its high bits are a digest of which calls were
// refused: a refusal waits for nobody, so it is the next call that finds out if the ranks refused
// different ones.
#pragma once

#include <cstdint>

#include "protocol/state/call_header.hpp"

namespace shuttle::protocol {

inline constexpr unsigned kCallNumberBits = 47;
inline constexpr unsigned kRefusedKindBits = 3;  // The digest's lowest: the last refusal's kind.

SHUTTLE_HD constexpr std::uint64_t call_number(std::uint64_t sequence) {
  return sequence % (std::uint64_t{1} << kCallNumberBits);
}

SHUTTLE_HD constexpr Operation last_refused(std::uint64_t sequence) {
  return static_cast<Operation>((sequence >> kCallNumberBits) % (1U << kRefusedKindBits));
}

/// `refusals` with one more.
SHUTTLE_HD constexpr std::uint64_t with_refusal(std::uint64_t refusals, Operation refused) {
  constexpr std::uint64_t kPrime = 8191;  // The largest that leaves the word's sign bit clear.
  const std::uint64_t earlier = (refusals >> kCallNumberBits) % kPrime;
  const std::uint64_t digest = earlier << kRefusedKindBits | static_cast<unsigned>(refused);
  return digest << kCallNumberBits | (call_number(refusals) + 1);
}

}  // namespace shuttle::protocol
