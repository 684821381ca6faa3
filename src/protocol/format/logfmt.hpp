// LogFMT, a lossy wire format for bfloat16 rows. A value is a sign and a 9-bit code on a
// logarithmic grid that spans its group's magnitudes; code 0 is zero.
#pragma once

#include <cmath>
#include <cstdint>

#include "protocol/base/floats.hpp"

namespace shuttle::protocol::logfmt {

inline constexpr int kGroupChannels = 128;

/// The least and the largest magnitude. As integers they keep their order, with NaN above all.
struct alignas(4) Bounds {
  BFloat16::Stored least;
  BFloat16::Stored largest;

  SHUTTLE_HD void include(Bounds other) {
    *this = {min(least, other.least), max(largest, other.largest)};
  }
  [[nodiscard]] SHUTTLE_HD bool encodable() const {
    return least < largest && largest < BFloat16::narrow(1);
  }
};

class Grid {
 public:
  SHUTTLE_HD explicit Grid(Bounds bounds) {
    const float high = log2f(BFloat16::widen(bounds.largest));
    low_ = max(log2f(BFloat16::widen(bounds.least)), high - kOctaves);
    step_ = (high - low_) / (kLastCode - 1);
  }

  [[nodiscard]] SHUTTLE_HD std::uint32_t encode(BFloat16::Stored value) const {
    const float steps = (log2f(BFloat16::widen(value & BFloat16::kMagnitude)) - low_) / step_;
    // Rounds to the nearest value, not the nearest logarithm: the linear midpoint of two codes lies
    // ln(2) / 8 * step^2 above the logarithmic one.
    const float code = floorf(steps + 1.5F - 0.08664F * step_);
    const float kept = steps < -0.5F ? 0 : min<float>(max(code, 1.0F), kLastCode);
    return static_cast<std::uint32_t>(kept) | (value > BFloat16::kMagnitude ? kNegative : 0);
  }

  [[nodiscard]] SHUTTLE_HD float decode(std::uint32_t bits) const {
    const auto code = static_cast<float>(bits & kLastCode);
    const float magnitude = code == 0 ? 0 : exp2f(low_ + (code - 1) * step_);
    return (bits & kNegative) != 0 ? -magnitude : magnitude;
  }

 private:
  static constexpr float kOctaves = 32;
  static constexpr std::uint32_t kLastCode = 511;
  static constexpr std::uint32_t kNegative = 512;

  float low_;
  float step_;
};

}  // namespace shuttle::protocol::logfmt
