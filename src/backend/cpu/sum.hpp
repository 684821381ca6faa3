#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

#include "protocol/base/limits.hpp"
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

/// A throughput mover's `sum`.
class Summer {
 public:
  /// For each sum, `write(to, add)` must call `add` with the address that is to get it.
  template <typename SummandAt, typename Write>
  void run(Type type, int count, int bytes, SummandAt summand_at, int in_subtotal, Write write) {
    int terms = 0;
    bool weighted = false;
    const auto add = [&](std::byte* to) {
      sum_rows(type, std::span(rows_).first(terms), bytes, to,
               weighted ? factors_.data() : nullptr);
      terms = 0;
      weighted = false;
    };
    for (int i = 0; i < count; ++i) {
      const auto summand = summand_at(i);
      if (summand.from != nullptr || in_subtotal > 0) {
        rows_[terms] = summand.from != nullptr ? summand.from : subtotal_.data();
        factors_[terms++] = summand.factor;
        weighted |= summand.factor != 1;
      }
      if (i + 1 == in_subtotal) add(subtotal_.data());
      if (summand.to != nullptr) write(summand.to, add);
    }
  }

 private:
  // Two biases, and a row from each local peer, each node or each top-k slot.
  static constexpr int kMaxTerms = std::max(kMaxRanksPerNode, kMaxNodes) + 2;

  std::array<const std::byte*, kMaxTerms> rows_{};
  std::array<float, kMaxTerms> factors_{};
  alignas(64) std::array<std::byte, protocol::kPieceBytes> subtotal_;
};

}  // namespace shuttle::cpu
