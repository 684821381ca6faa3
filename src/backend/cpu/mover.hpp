#pragma once

#include <array>
#include <cstddef>
#include <cstring>

#include "backend/cpu/encode.hpp"
#include "backend/cpu/sum.hpp"
#include "protocol/throughput/mover.hpp"

namespace shuttle::cpu {

#ifdef SHUTTLE_TEST_HOOKS
using Mover = hooks::LateMover;
#else
/// Moves rows with the thread's own vector loads and stores, which its signals already order.
class Mover {
 public:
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

  template <protocol::Codec C, typename To>
  void fan_out_encoded(C /*codec*/, float global_scale, const std::byte* from, int channels,
                       int count, To to, std::byte* scales) {
    encode(C::kId, global_scale, from, channels, encoded_.data(), scales);
    fan_out(
        1, protocol::value_bytes<C>(channels), [&](int /*only*/) { return encoded_.data(); }, count,
        [&](int /*only*/, int k) { return to(k); });
  }

  template <typename RowAt, typename TakeDot>
  static void weigh(Type type, const std::byte* from, int bytes, int count, RowAt row_at,
                    TakeDot take_dot) {
    weigh_piece(type, from, bytes, count, row_at, take_dot);
  }

  template <typename SummandAt>
  void sum(Type type, int count, int bytes, SummandAt summand_at, int in_subtotal) {
    summer_.run(type, count, bytes, summand_at, in_subtotal,
                [](std::byte* to, auto add) { add(to); });
  }

  static void acquire() {}
  static void flush() {}

 private:
  Summer summer_;
  std::array<std::byte, protocol::kPieceBytes> encoded_;
};
#endif
static_assert(protocol::throughput::Mover<Mover>);

}  // namespace shuttle::cpu
