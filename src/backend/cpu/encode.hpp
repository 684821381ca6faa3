#pragma once

#include <cstddef>

#include "protocol/format/format.hpp"

namespace shuttle::cpu {

/// Runs a format's codec over whole groups of bfloat16 channels.
void encode(Quantization format, float global_scale, const std::byte* from, int channels,
            std::byte* values, std::byte* scales);

}  // namespace shuttle::cpu
