// MXFP8: E4M3 values with a power-of-two scale, stored as its exponent, for each 32 channels.
#pragma once

#include "protocol/format/fp8.hpp"

namespace shuttle::protocol {

template <>
struct CodecOf<Quantization::kMxFp8> : CodecOf<Quantization::kUe8m0> {
  static constexpr Quantization kId = Quantization::kMxFp8;
  static constexpr int kGroup = 32;
};

}  // namespace shuttle::protocol
