// How a combine's roles find this rank's own rows of a token, with their factors and weights.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/throughput/combine/arguments.hpp"
#include "protocol/throughput/worker.hpp"

namespace shuttle::protocol::throughput {

/// The rows of some consecutive tokens, by token and then by top-k slot. It lasts for one step.
struct RowList {
  std::array<std::int32_t, kMaxSummedRows> rows;
  std::array<float, kMaxSummedRows> factors;
  std::array<std::uint8_t, kMaxSummedRows> tokens;  // Counted from the first.
  std::array<std::byte*, kMaxSummedRows> sums;      // As `Summand::to`, while the rows are folded.
};

template <Warp W, Mover M, Variant V, typename Scratch>
class RowReader : public Role<W, M, V, CombineArgs, Scratch> {
  using Base = Role<W, M, V, CombineArgs, Scratch>;

 protected:
  using Base::args_, Base::scratch_, Base::warp_;

  SHUTTLE_HD explicit RowReader(const Base& role) : Base(role) {}

  [[nodiscard]] SHUTTLE_HD RowList& listed() const { return scratch_.listed; }
  [[nodiscard]] SHUTTLE_HD const std::byte* listed_piece(int i, int piece) const {
    return args_.x + args_.split.offset(listed().rows[i], piece);
  }

  /// Lists the rows of `count` received tokens, and returns how many there are. In expert-major
  /// order, `gives_row(token, k)` chooses among the slots that share a row.
  template <typename GivesRow>
  SHUTTLE_HD int list_rows(int first_token, int count, bool by_expert, GivesRow gives_row) {
    constexpr FastDivisor kOne = 1;
    const FastDivisor topk = by_expert ? args_.token_rows.topk : kOne;
    return compact(
        warp_, count * topk,
        [&](int entry) {
          return !by_expert || gives_row(first_token + entry / topk, entry % topk);
        },
        [&](int i, int entry) {
          const int row =
              by_expert ? unflipped(args_.token_rows.of(first_token)[entry]) : first_token + entry;
          listed().rows[i] = row;
          listed().factors[i] = args_.factors == nullptr ? 1 : args_.factors[row];
          listed().tokens[i] = static_cast<std::uint8_t>(entry / topk);
        });
  }

  /// The same, in the order in which this rank adds them.
  SHUTTLE_HD int list_summed_rows(int first_token, int count) {
    return list_rows(first_token, count, args_.routes.expert_major, [&](int token, int k) {
      return args_.token_rows.introduces(token, k, args_.header.rows_held);
    });
  }

  /// What this rank adds to one of the weights, counted through all top-k slots of its tokens.
  [[nodiscard]] SHUTTLE_HD float own_weight(std::int64_t entry) const {
    if (!args_.routes.expert_major) return args_.weights[entry];
    const int row = args_.token_rows.row(entry);
    return row >= 0 && row < args_.header.rows_held ? args_.weights[row] : 0.0F;
  }
};

}  // namespace shuttle::protocol::throughput
