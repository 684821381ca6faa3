#pragma once

#include <cstddef>
#include <span>

#include "shuttle/types.hpp"

namespace shuttle::cpu {

/// Adds `bytes` of each row in FP32, from zero and in order, and rounds once, to nearest even. With
/// `weights`, each row is first multiplied by its own.
void sum_rows(Type type, std::span<const std::byte* const> rows, int bytes, std::byte* to,
              const float* weights = nullptr);

}  // namespace shuttle::cpu
