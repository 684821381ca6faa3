// The conversions have no branches, so that the compiler turns the loops into vector code.
#include "backend/cpu/sum.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "backend/cpu/vectorised.hpp"
#include "protocol/base/floats.hpp"

namespace shuttle::cpu {
namespace {

using protocol::BFloat16;
using protocol::kInfinity;
using protocol::kSign;
using protocol::round_off;
using protocol::select;
using std::bit_cast;
using std::uint32_t;

struct Float32 {
  using Stored = float;
  static float widen(float value) { return value; }
  static float narrow(float value) { return value; }
};

struct Float16 {
  using Stored = std::uint16_t;
  static constexpr uint32_t kRebias = (127U - 15U) << 23U;
  static constexpr uint32_t kMinNormal = kRebias + (1U << 23U);  // 2^-14, as FP32.
  static constexpr uint32_t kHalfInfinity = 0x7c00;

  static float widen(Stored value) {
    const uint32_t size = value & 0x7fffU;
    const auto subnormal =
        bit_cast<uint32_t>(static_cast<float>(static_cast<int>(size)) * 0x1p-24F);
    const uint32_t normal = ((size << 13U) + kRebias) | select(size >= kHalfInfinity, kInfinity, 0);
    return bit_cast<float>((uint32_t{value} << 16U & kSign) |
                           select(size < 0x400, subnormal, normal));
  }

  static Stored narrow(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    const uint32_t size = bits & ~kSign;
    // Between 0.5 and 1, FP32's step is FP16's subnormal step, so the addition does the rounding.
    const uint32_t subnormal =
        bit_cast<uint32_t>(bit_cast<float>(size) + 0.5F) - bit_cast<uint32_t>(0.5F);
    const uint32_t normal = std::min(round_off(size - kRebias, 13), kHalfInfinity);
    const uint32_t result = (bits & kSign) >> 16U | select(size < kMinNormal, subnormal, normal);
    return static_cast<Stored>(select(size > kInfinity, 0x7fff, result));
  }
};

template <typename Format>
[[gnu::always_inline]] inline void sum_as(std::span<const std::byte* const> rows, int bytes,
                                          std::byte* to, const float* weights) {
  using Stored = Format::Stored;
  constexpr std::size_t kRun = 1024;  // The totals stay in the first-level cache.
  const std::size_t elements = bytes / sizeof(Stored);
  std::array<float, kRun> totals;
  for (std::size_t first = 0; first < elements; first += kRun) {
    const std::size_t count = std::min(kRun, elements - first);
    std::fill_n(totals.begin(), count, 0.0F);
    for (std::size_t k = 0; k < rows.size(); ++k) {
      const std::byte* row = rows[k];
      const float weight = weights == nullptr ? 1 : weights[k];
      for (std::size_t i = 0; i < count; ++i) {
        Stored value;
        std::memcpy(&value, row + (first + i) * sizeof(Stored), sizeof(Stored));
        totals[i] = protocol::add_product(totals[i], Format::widen(value), weight);
      }
    }
    for (std::size_t i = 0; i < count; ++i) {
      const Stored value = Format::narrow(totals[i]);
      std::memcpy(to + (first + i) * sizeof(Stored), &value, sizeof(Stored));
    }
  }
}

/// Several totals, so that the loop becomes vector code.
template <typename Format>
[[gnu::always_inline]] inline float dot_as(const std::byte* first, const std::byte* second,
                                           int bytes) {
  using Stored = Format::Stored;
  constexpr std::size_t kLanes = kRowAlignment / sizeof(Stored);
  std::array<float, kLanes> totals{};
  for (int at = 0; at < bytes; at += kRowAlignment) {
    std::array<Stored, kLanes> left;
    std::array<Stored, kLanes> right;
    std::memcpy(left.data(), first + at, kRowAlignment);
    std::memcpy(right.data(), second + at, kRowAlignment);
    for (std::size_t i = 0; i < kLanes; ++i)
      totals[i] += Format::widen(left[i]) * Format::widen(right[i]);
  }
  return std::accumulate(totals.begin(), totals.end(), 0.0F);
}

}  // namespace

float dot_product(Type type, const std::byte* first, const std::byte* second, int bytes) {
  if (type == Type::kBFloat16) return dot_as<BFloat16>(first, second, bytes);
  if (type == Type::kFloat16) return dot_as<Float16>(first, second, bytes);
  return dot_as<Float32>(first, second, bytes);
}

void sum_rows(Type type, std::span<const std::byte* const> rows, int bytes, std::byte* to,
              const float* weights) {
  vectorised([&]() __attribute__((always_inline)) {
    if (type == Type::kBFloat16) {
      sum_as<BFloat16>(rows, bytes, to, weights);
    } else if (type == Type::kFloat16) {
      sum_as<Float16>(rows, bytes, to, weights);
    } else {
      sum_as<Float32>(rows, bytes, to, weights);
    }
  });
}

}  // namespace shuttle::cpu
