#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "backend/cpu/sum.hpp"
#include "protocol/throughput/mover.hpp"

namespace shuttle::cpu {

#ifdef SHUTTLE_TEST_HOOKS
using Mover = hooks::LateMover;
#else
/// Moves rows with the thread's own vector loads and stores, which its signals already order.
class Mover {
 public:
  void fetch(const std::byte* from, int bytes) {
    fetched_ = from;
    bytes_ = bytes;
  }

  /// The first copy brings the piece into the cache, and the others read it there.
  template <typename To>
  void scatter(int count, To to) const {
    for (int i = 0; i < count; ++i) std::memcpy(to(i), fetched_, bytes_);
  }

  template <typename From, typename To>
  static void copy(int count, int bytes, From from, To to) {
    for (int i = 0; i < count; ++i) std::memcpy(to(i), from(i), bytes);
  }

  template <typename From, typename To>
  static void fan_out(int count, int bytes, From from, int copies, To to) {
    for (int i = 0; i < count * copies; ++i) {
      if (std::byte* row = to(i / copies, i % copies)) std::memcpy(row, from(i / copies), bytes);
    }
  }

  template <typename RowAt, typename TakeDot>
  static void weigh(Type type, const std::byte* from, int bytes, int count, RowAt row_at,
                    TakeDot take_dot) {
    weigh_piece(type, from, bytes, count, row_at, take_dot);
  }

  template <typename From>
  void sum(Type type, int count, int bytes, From from, std::byte* to) {
    for (int i = 0; i < count; ++i) terms_[i] = from(i);
    sum_rows(type, std::span(terms_).first(count), bytes, to);
  }

  template <typename From, typename Factor>
  void weighted_sum(Type type, int count, int bytes, From from, Factor factor, std::byte* to) {
    for (int i = 0; i < count; ++i) {
      terms_[i] = from(i);
      factors_[i] = factor(i);
    }
    sum_rows(type, std::span(terms_).first(count), bytes, to, factors_.data());
  }

  static void acquire() {}
  static void flush() {}

 private:
  const std::byte* fetched_ = nullptr;
  int bytes_ = 0;
  // Two biases, and a row from each local peer or each node.
  std::array<const std::byte*, protocol::max(kMaxRanksPerNode, kMaxNodes) + 2> terms_{};
  std::array<float, kMaxTopK + 2> factors_{};
};
#endif
static_assert(protocol::throughput::Mover<Mover>);

}  // namespace shuttle::cpu
