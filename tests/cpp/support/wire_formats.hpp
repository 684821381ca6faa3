// The lossy formats, by their definitions.
#pragma once

#include <cstdint>
#include <vector>

#include "shuttle/types.hpp"
#include "support/bytes.hpp"

namespace shuttle::test {

inline constexpr int kGroup = 128;  // Channels that share an FP8 scale, or a LogFMT range.

/// These round to nearest, ties to even, and saturate.
std::uint8_t encode_e4m3(float value);
std::uint8_t encode_e2m1(float value);

/// The channels that share a scale.
int group_of(Quantization quantization);
/// What the hidden size must be a multiple of.
int hidden_multiple(Quantization quantization);
bool has_byte_scales(Quantization quantization);
// The sizes of a quantised row.
int value_bytes(int hidden, Quantization quantization);
int scale_words(int hidden, Quantization quantization);

struct QuantizedRow {
  Bytes values;
  std::vector<std::uint32_t> scales;  // Each the bits of a float, or four scales of one byte.
};

/// Only NVFP4 uses `global_scale`.
QuantizedRow quantize(const std::vector<float>& row, Quantization quantization, float global_scale);
/// What the receiver of an FP8 combine takes a row to be.
std::vector<float> through_fp8(const std::vector<float>& row);

/// The channels that LogFMT either encodes together or leaves alone.
int logfmt_block(int hidden);
/// The most that LogFMT may move each value: half a step, or nothing where it does not encode.
std::vector<float> logfmt_errors(const std::vector<float>& row);

}  // namespace shuttle::test
