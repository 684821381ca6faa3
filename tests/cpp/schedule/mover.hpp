// A throughput mover that does everything as late as protocol/throughput/mover.hpp allows.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "backend/cpu/sum.hpp"
#include "protocol/base/limits.hpp"
#include "schedule/hooks.hpp"

namespace shuttle::test::schedule {

class LateMover {
 public:
  void fetch(const std::byte* from, int bytes) {
    step();
    fetched_ = from;
    bytes_ = bytes;
  }

  template <typename To>
  void scatter(int count, To to) const {
    for (int i = 0; i < count; ++i) tma_store(to(i), fetched_, bytes_);
  }

  template <typename From, typename To>
  static void copy(int count, int bytes, From from, To to) {
    for (int i = 0; i < count; ++i) tma_copy(to(i), from(i), bytes);
  }

  template <typename From, typename To>
  static void fan_out(int count, int bytes, From from, int copies, To to) {
    for (int i = 0; i < count; ++i) {
      step();
      for (int k = 0; k < copies; ++k) {
        if (std::byte* row = to(i, k)) tma_store(row, from(i), bytes);
      }
    }
  }

  template <typename RowAt, typename TakeDot>
  static void weigh(Type type, const std::byte* from, int bytes, int count, RowAt row_at,
                    TakeDot take_dot) {
    step();
    cpu::weigh_piece(type, from, bytes, count, row_at, take_dot);
  }

  template <typename From>
  static void sum(Type type, int count, int bytes, From from, std::byte* to) {
    weighted_sum(type, count, bytes, from, [](int /*i*/) { return 1.0F; }, to);
  }

  template <typename From, typename Factor>
  static void weighted_sum(Type type, int count, int bytes, From from, Factor factor,
                           std::byte* to) {
    std::vector<const std::byte*> terms(count);
    std::vector<float> factors(count);
    for (int i = 0; i < count; ++i) {
      terms[i] = from(i);
      factors[i] = factor(i);
    }
    std::array<std::byte, protocol::kPieceBytes> total;
    step();
    cpu::sum_rows(type, terms, bytes, total.data(), factors.data());
    tma_store(to, total.data(), bytes);
  }

  static void acquire() { step(); }
  static void flush() { schedule::flush(); }

 private:
  const std::byte* fetched_ = nullptr;
  int bytes_ = 0;
};

}  // namespace shuttle::test::schedule
