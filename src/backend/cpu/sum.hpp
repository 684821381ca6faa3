#pragma once

#include <cstddef>
#include <span>

#include "protocol/throughput/combine/add_parts.hpp"
#include "shuttle/types.hpp"

namespace shuttle::cpu {

/// Adds `bytes` of each row in FP32, from zero and in order, and rounds once, to nearest even. With
/// `weights`, each row is first multiplied by its own.
void sum_rows(Type type, std::span<const std::byte* const> rows, int bytes, std::byte* to,
              const float* weights = nullptr);

void add_parts(const protocol::throughput::Parts& parts);

}  // namespace shuttle::cpu
