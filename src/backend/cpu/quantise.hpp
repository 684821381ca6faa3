#pragma once

#include <cstddef>
#include <cstdint>

#include "shuttle/types.hpp"

namespace shuttle::cpu {

/// Turns `groups` groups of bfloat16 channels into E4M3 values, and gives each group's scale.
void quantise(const std::byte* from, int groups, bool power_of_two, std::uint8_t* values,
              float* scales);

/// The same for a throughput piece, whose scales are stored in the form of their `kind`.
void quantise_piece(Quantization kind, const std::byte* from, int channels, std::byte* values,
                    std::byte* scales);

}  // namespace shuttle::cpu
