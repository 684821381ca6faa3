// The kernel that writes a gated combine's input while the combine runs. Like a GEMM it writes
// *tiles*, each some columns of a counter's rows, in any order, and adds 1 to the counter for each.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "schedule/hooks.hpp"
#include "schedule/result.hpp"
#include "schedule/scheduler.hpp"

namespace shuttle::test::schedule {

class Producer {
 public:
  /// It takes what `x` holds, and leaves poison there until it runs. `counters` holds a zero for
  /// each of the `rows`, of which each expert has `capacity`.
  Producer(std::uint64_t seed, Array x, const std::vector<Row>& rows, int capacity, Array counters)
      : random_(seed),
        x_(x),
        values_(x.begin(), x.end()),
        hidden_(rows.empty() ? 0 : static_cast<int>(x.size() / rows.size())),
        counters_(reinterpret_cast<std::uint32_t*>(counters.data())),
        block_rows_(random_.pick({0, 0, 1, 2, 3, 64})),
        target_(random_.between(1, 2)),
        sms_(random_.between(1, 3)) {
    std::ranges::fill(x, kPoisoned);
    const int step = block_rows_ == 0 ? capacity : block_rows_;
    int counter = 0;
    for (int start = 0; start < std::ssize(rows); start += capacity) {
      const auto held = std::ranges::count_if(std::span(rows).subspan(start, capacity),
                                              [](const Row& row) { return row.source >= 0; });
      for (int row = 0; row < capacity; row += step, ++counter) {
        const int count = std::clamp(static_cast<int>(held) - row, 0, step);
        if (count == 0 && block_rows_ != 0) continue;
        for (int part = 0; part < target_; ++part)
          tiles_.push_back({counter, start + row, count, part});
      }
    }
  }

  [[nodiscard]] Gate gate() const {
    return {counters_, static_cast<std::uint32_t>(target_), block_rows_, sms_};
  }
  /// True from just before the last counter comes.
  [[nodiscard]] bool has_raised_all() const { return tiles_.empty(); }

  void run(Scheduler& scheduler) {
    const int pause_percent = random_.pick({0, 10, 40});
    while (!tiles_.empty()) {
      if (random_.percent(pause_percent)) pause(scheduler);
      std::swap(tiles_[random_.bits() % tiles_.size()], tiles_.back());
      const Tile tile = tiles_.back();
      write(tile);
      tiles_.pop_back();
      Ref(counters_[tile.counter]).fetch_add(1, std::memory_order_release);
    }
  }

 private:
  struct Tile {
    int counter;
    int first_row;
    int rows;
    int part;  // Of the columns.
  };

  /// Until nobody else can take a step. The clock then takes its shortest tick, so that no deadline
  /// comes near.
  static void pause(Scheduler& scheduler) {
    scheduler.note_progress();
    back_off(0);
  }

  void write(const Tile& tile) const {
    const int columns = hidden_ / target_;
    for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      const int at = row * hidden_ + tile.part * columns;
      store(&x_[at], &values_[at], columns * sizeof(std::int32_t));
    }
  }

  Random random_;
  Array x_;
  Words values_;
  int hidden_;
  std::uint32_t* counters_;
  int block_rows_;
  int target_;
  int sms_;
  std::vector<Tile> tiles_;  // That are left.
};

}  // namespace shuttle::test::schedule
