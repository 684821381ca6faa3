// NVFP4: E2M1 values with an E4M3 scale for each 16 channels. The caller's *global scale* brings
// those scales into E4M3's range, and a consumer divides by it.
#pragma once

#include <bit>
#include <cstdint>

#include "protocol/format/codec.hpp"
#include "protocol/format/e2m1.hpp"
#include "protocol/format/e4m3.hpp"

namespace shuttle::protocol {

template <>
struct CodecOf<Quantization::kNvFp4> {
  static constexpr Quantization kId = Quantization::kNvFp4;
  using Element = E2M1;
  using Stored = std::uint8_t;
  static constexpr int kGroup = 16;
  static constexpr bool kSeesNan = true;  // E2M1 has no NaN or infinity, so the scale must tell.

  SHUTTLE_HD static Scale<Stored> scale(float largest, float global_scale) {
    const std::uint32_t code =
        select(std::bit_cast<std::uint32_t>(largest) < kInfinity,
               E4M3::narrow(global_scale * largest / E2M1::kLargest), E4M3::kNan);
    const float rounded = E4M3::widen(code)[0];
    return {static_cast<Stored>(code), rounded == 0 ? 0 : global_scale / rounded};
  }
};

}  // namespace shuttle::protocol
