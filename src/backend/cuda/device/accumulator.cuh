// FP32 totals for one 16-byte vector of a row.
#pragma once

#include <cuda_fp16.h>

#include <array>
#include <bit>
#include <cstdint>

#include "protocol/base/floats.hpp"
#include "shuttle/types.hpp"

namespace shuttle::cuda_backend {

using protocol::kVectorBytes;

template <Type kType>
class Accumulator {
 public:
  __device__ void add(const uint4& vector) {
    for_values(vector, [](float& total, float value) { total += value; });
  }
  __device__ void add(const uint4& vector, float weight) {
    for_values(vector, [&](float& total, float value) {
      total = protocol::add_product(total, value, weight);
    });
  }

  [[nodiscard]] __device__ uint4 rounded() const { return {word(0), word(1), word(2), word(3)}; }

  [[nodiscard]] __device__ static uint4 scaled(const uint4& vector, float factor) {
    Accumulator product;
    product.for_values(vector, [&](float& total, float value) { total = value * factor; });
    return product.rounded();
  }
  [[nodiscard]] __device__ static float dot(const uint4& first, const uint4& second) {
    Accumulator values;
    values.for_values(first, [](float& total, float value) { total = value; });
    float sum = 0;
    values.for_values(second, [&](float& total, float value) { sum = fmaf(total, value, sum); });
    return sum;
  }

 private:
  template <typename Add>
  __device__ void for_values(const uint4& vector, Add add) {
    add_word(0, vector.x, add);
    add_word(1, vector.y, add);
    add_word(2, vector.z, add);
    add_word(3, vector.w, add);
  }

  template <typename Add>
  __device__ void add_word(int i, std::uint32_t bits, Add add) {
    if constexpr (kType == Type::kFloat32) {
      add(totals_[i], __uint_as_float(bits));
    } else if constexpr (kType == Type::kBFloat16) {
      add(totals_[2 * i], __uint_as_float(bits << 16U));
      add(totals_[2 * i + 1], __uint_as_float(bits & 0xffff'0000U));
    } else {
      add(totals_[2 * i], __half2float(__ushort_as_half(static_cast<std::uint16_t>(bits))));
      add(totals_[2 * i + 1],
          __half2float(__ushort_as_half(static_cast<std::uint16_t>(bits >> 16U))));
    }
  }

  [[nodiscard]] __device__ std::uint32_t word(int i) const {
    if constexpr (kType == Type::kFloat32) {
      return __float_as_uint(totals_[i]);
    } else if constexpr (kType == Type::kBFloat16) {
      return protocol::BFloat16::narrow(totals_[2 * i], totals_[2 * i + 1]);
    } else {
      const __half2_raw pair = __floats2half2_rn(totals_[2 * i], totals_[2 * i + 1]);
      return pair.x | std::uint32_t{pair.y} << 16U;
    }
  }

  std::array<float, kVectorBytes / size_of(kType)> totals_{};
};

/// Calls `use` with an empty accumulator of `type`.
template <typename Use>
__device__ __forceinline__ void with_accumulator(Type type, Use use) {
  if (type == Type::kBFloat16) {
    use(Accumulator<Type::kBFloat16>{});
  } else if (type == Type::kFloat16) {
    use(Accumulator<Type::kFloat16>{});
  } else {
    use(Accumulator<Type::kFloat32>{});
  }
}

}  // namespace shuttle::cuda_backend
