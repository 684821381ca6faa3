#pragma once

#include <cstddef>
#include <span>

#include "shuttle/types.hpp"

namespace shuttle::cpu {

/// Adds `bytes` of each row in FP32, from zero and in order, and rounds once, to nearest even. With
/// `weights`, each row is first multiplied by its own.
void sum_rows(Type type, std::span<const std::byte* const> rows, int bytes, std::byte* to,
              const float* weights = nullptr);

/// In FP32, and in a fixed order.
float dot_product(Type type, const std::byte* first, const std::byte* second, int bytes);

/// A throughput mover's `weigh`.
template <typename RowAt, typename TakeDot>
void weigh_piece(Type type, const std::byte* from, int bytes, int count, RowAt row_at,
                 TakeDot take_dot) {
  for (int k = 0; k < count; ++k) {
    const auto row = row_at(k);
    if (row.to != nullptr) sum_rows(type, {&from, 1}, bytes, row.to, &row.factor);
    if (row.other != nullptr) take_dot(k, dot_product(type, from, row.other, bytes));
  }
}

}  // namespace shuttle::cpu
