// Integer division by a value that is known before the launch.
#pragma once

#include <bit>
#include <cstdint>

#include "protocol/base/platform.hpp"

namespace shuttle::protocol {

/// A number that divides others, from 0 to INT32_MAX, by a multiplication and a shift. A GPU has no
/// instruction for that. Its emulation takes two dozen, which show in a small call, and crowd the
/// instruction cache in a large one.
class FastDivisor {
 public:
  FastDivisor() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): it stands for the number.
  SHUTTLE_HD constexpr FastDivisor(int value)
      : value_(value),
        shift_(31 + std::bit_width(static_cast<unsigned>(max(value, 1) - 1))),
        factor_(static_cast<std::uint32_t>((std::uint64_t{1} << shift_) / max(value, 1) + 1)) {}

  // NOLINTNEXTLINE(google-explicit-constructor)
  SHUTTLE_HD constexpr operator int() const { return value_; }

  SHUTTLE_HD friend constexpr int operator/(int number, FastDivisor divisor) {
    const std::uint64_t product =
        std::uint64_t{divisor.factor_} * static_cast<std::uint32_t>(number);
    return static_cast<int>(product >> divisor.shift_);
  }
  SHUTTLE_HD friend constexpr int operator%(int number, FastDivisor divisor) {
    return number - number / divisor * divisor.value_;
  }

 private:
  int value_ = 0;
  unsigned shift_ = 0;
  std::uint32_t factor_ = 0;
};

}  // namespace shuttle::protocol
