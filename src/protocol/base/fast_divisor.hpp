// Integer division by a value that is known before the launch.
#pragma once

#include <cstdint>

#include "protocol/base/platform.hpp"

namespace shuttle::protocol {

/// Divides by a multiplication and a shift. A GPU has no integer division instruction, and its
/// emulation is slow enough to show in a small call. It is exact for numbers below 2^24 and
/// divisors up to 2^16.
class FastDivisor {
 public:
  FastDivisor() = default;
  explicit FastDivisor(int value) : factor_((std::uint64_t{1} << kShift) / max(value, 1) + 1) {}

  SHUTTLE_HD friend int operator/(int number, FastDivisor divisor) {
    return static_cast<int>(static_cast<std::uint32_t>(number) * divisor.factor_ >> kShift);
  }

 private:
  static constexpr unsigned kShift = 40;

  std::uint64_t factor_ = 0;
};

}  // namespace shuttle::protocol
