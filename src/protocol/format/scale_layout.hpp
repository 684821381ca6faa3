// Where the words of a row's scales lie in a result of [experts, rows, words]. In every layout they
// are evenly spaced.
#pragma once

#include <cstdint>

#include "protocol/base/platform.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol {

/// A *tile* is one word of 128 rows, as Blackwell's tensor cores load them: 32 times the four rows
/// that are 32 apart.
inline constexpr int kTileRows = 128;

class ScaleIndex {
 public:
  ScaleIndex() = default;
  ScaleIndex(ScaleLayout layout, int rows, int words)
      : expert_step_(std::int64_t{words} * rows_held(layout, rows)) {
    constexpr int kQuarter = kTileRows / 4;
    const int step = layout == ScaleLayout::kRowMajor ? words : 1;
    row_step_ = step;
    quarter_step_ = kQuarter * step;
    tile_step_ = kTileRows * step;
    word_step_ = layout == ScaleLayout::kRowMajor ? 1 : rows;
    if (layout != ScaleLayout::kTiled) return;
    row_step_ = 4;
    quarter_step_ = 1;
    tile_step_ = kTileRows * words;
    word_step_ = kTileRows;
  }

  /// The rows that the result has room for.
  static constexpr int rows_held(ScaleLayout layout, int rows) {
    return layout == ScaleLayout::kTiled ? round_up(rows, kTileRows) : rows;
  }

  /// The index of the row's first word.
  [[nodiscard]] SHUTTLE_HD std::int64_t first(int expert, unsigned row) const {
    return expert * expert_step_ + std::int64_t{row / kTileRows} * tile_step_ +
           (row / 32 % 4 * quarter_step_ + row % 32 * row_step_);
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t word_step() const { return word_step_; }

 private:
  std::int64_t expert_step_ = 0;
  int tile_step_ = 0;
  int quarter_step_ = 0;
  int row_step_ = 0;
  int word_step_ = 0;
};

}  // namespace shuttle::protocol
