// A throughput mover that does everything as late as protocol/throughput/mover.hpp allows.
#pragma once

#include <array>
#include <cstddef>

#include "backend/cpu/sum.hpp"
#include "protocol/base/limits.hpp"
#include "schedule/hooks.hpp"

namespace shuttle::cpu {
// Its header needs all of protocol/base/platform.hpp, which includes this one at its start.
void encode(Quantization format, float global_scale, const std::byte* from, int channels,
            std::byte* values, std::byte* scales);
}  // namespace shuttle::cpu

namespace shuttle::test::schedule {

class LateMover {
 public:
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

  template <typename C, typename To>
  void fan_out_encoded(C /*codec*/, float global_scale, const std::byte* from, int channels,
                       int count, To to, std::byte* scales) {
    cpu::encode(C::kId, global_scale, from, channels, result_.data(), scales);
    fan_out(
        1, channels * C::Element::kBits / 8, [&](int /*only*/) { return result_.data(); }, count,
        [&](int /*only*/, int k) { return to(k); });
  }

  template <typename RowAt, typename TakeDot>
  static void weigh(Type type, const std::byte* from, int bytes, int count, RowAt row_at,
                    TakeDot take_dot) {
    step();
    cpu::weigh_piece(type, from, bytes, count, row_at, take_dot);
  }

  template <typename SummandAt>
  void sum(Type type, int count, int bytes, SummandAt summand_at, int in_subtotal) {
    step();
    summer_.run(type, count, bytes, summand_at, in_subtotal, [&](std::byte* to, auto add) {
      add(result_.data());
      tma_store(to, result_.data(), bytes);
    });
  }

  static void acquire() { step(); }
  static void flush() { schedule::flush(); }

 private:
  cpu::Summer summer_;
  std::array<std::byte, protocol::kPieceBytes> result_;
};

}  // namespace shuttle::test::schedule
