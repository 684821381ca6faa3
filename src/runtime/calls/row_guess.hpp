// How many rows to allocate for a dispatch before its counts have reached the host.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>

#include "shuttle/communicator.hpp"

namespace shuttle::runtime {

/// While the host learns the counts and allocates, the GPU is idle for about as long as a small
/// dispatch takes. The layers of a model repeat a batch's shape, and so the rows that the last
/// ones received are a good guess. A guess that is too low costs only empty launches.
class RowGuess {
 public:
  /// None for a batch of a new shape, or for one so large that the wait does not matter.
  [[nodiscard]] std::optional<std::int64_t> rows(const Routing& routing,
                                                 std::int64_t row_bytes) const {
    const bool small = rows_ <= kMaxBytes / row_bytes;
    return shape_ == shape_of(routing) && small ? std::optional(rows_) : std::nullopt;
  }

  /// The guess rises at once and falls slowly, since layers differ in which rank is the fullest.
  void learn(const Routing& routing, std::int64_t rows) {
    const bool repeated = std::exchange(shape_, shape_of(routing)) == shape_of(routing);
    rows_ = std::max(rows + rows / 8 + kSpareRows, repeated ? rows_ - rows_ / 32 : 0);
  }

 private:
  static constexpr std::int64_t kMaxBytes = 16 << 20;
  static constexpr std::int64_t kSpareRows = 8;

  using Shape = std::tuple<std::int64_t, int, Order, int>;
  static Shape shape_of(const Routing& routing) {
    return {routing.tokens, routing.experts, routing.order, routing.alignment};
  }

  Shape shape_{};
  std::int64_t rows_ = 0;
};

}  // namespace shuttle::runtime
