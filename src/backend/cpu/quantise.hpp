#pragma once

#include <cstddef>
#include <cstdint>

namespace shuttle::cpu {

/// Turns `groups` groups of bfloat16 channels into E4M3 values, and gives each group's scale.
void quantise(const std::byte* from, int groups, bool power_of_two, std::uint8_t* values,
              float* scales);

}  // namespace shuttle::cpu
