// A call's output arrays, and the check of them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "schedule/failure.hpp"
#include "schedule/reference.hpp"

namespace shuttle::test::schedule {

using Array = std::span<std::int32_t>;

inline constexpr int kGuardWords = 4;  // After every array.

struct Result {
  enum class IfFailed : std::uint8_t {
    kPoison,
    kZeros,
    kOnes,
    kPoisonOrExact,  // Word by word.
    kAnything,
  };

  const char* name;
  Array array;
  Words exact;
  IfFailed if_failed = IfFailed::kPoison;

  /// Why it is not what a call that `failed`, or did not, must leave; or nothing.
  [[nodiscard]] std::string flaw(bool failed) const {
    for (std::size_t i = 0; i < array.size(); ++i) {
      if (failed ? marks_failure(i) : array[i] == exact[i]) continue;
      return concat("word ", i, " of ", name, " is ", array[i], ", where exact is ", exact[i]);
    }
    return "";
  }

  [[nodiscard]] bool marks_failure(std::size_t i) const {
    if (if_failed == IfFailed::kAnything) return true;
    if (if_failed == IfFailed::kPoisonOrExact && array[i] == exact[i]) return true;
    if (if_failed == IfFailed::kOnes) return array[i] == 1;
    return array[i] == (if_failed == IfFailed::kZeros ? 0 : kPoisoned);
  }
};

/// All of a call's results must be exact or, if its rank has a fault, all marked as failed.
inline void check_results(int rank, const Call& call, const std::vector<Result>& results,
                          bool has_fault) {
  const auto reject = [&](const std::string& why) {
    fail(concat("rank ", rank, ", ", call.name(), ": ", why));
  };
  std::string inexact;
  for (const Result& result : results) {
    if (std::count(result.array.data() + result.array.size(),
                   result.array.data() + result.array.size() + kGuardWords,
                   kUnwritten) != kGuardWords) {
      reject(concat(result.name, " was written beyond its end"));
    }
    if (inexact.empty()) inexact = result.flaw(false);
  }
  if (inexact.empty()) return;
  if (!has_fault) reject(inexact);
  for (const Result& result : results) {
    const std::string unmarked = result.flaw(true);
    if (!unmarked.empty()) reject("it failed, but " + unmarked);
  }
}

}  // namespace shuttle::test::schedule
