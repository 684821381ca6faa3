#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "backend/cpu/encode.hpp"
#include "backend/cpu/sum.hpp"
#include "protocol/low_latency/mover.hpp"

namespace shuttle::cpu {

class LowLatencyMover {
  using PacketLayout = protocol::low_latency::PacketLayout;

 public:
  void fetch(const std::byte* from, int bytes, bool /*encoded*/) {
    fetched_ = from;
    bytes_ = bytes;
  }

  template <typename To>
  void scatter(int count, To to, int offset) const {
    for (int i = 0; i < count; ++i) store(to(i) + offset, fetched_, bytes_);
  }

  template <protocol::Codec C, typename To>
  void scatter_encoded(C /*codec*/, float global_scale, int count, To to,
                       PacketLayout packet_layout, int offset, int scales_offset) const {
    std::array<std::byte, protocol::value_bytes<C>(kMaxChannels)> values;
    std::array<std::byte, protocol::scale_bytes<C>(kMaxChannels)> scales;
    const int channels = bytes_ / 2;
    encode(C::kId, global_scale, fetched_, channels, values.data(), scales.data());
    for (int i = 0; i < count; ++i) {
      write(to(i), packet_layout, offset,
            std::span(values).first(protocol::value_bytes<C>(channels)));
      write(to(i), packet_layout, scales_offset,
            std::span(scales).first(protocol::scale_bytes<C>(channels)));
    }
  }

  static void weighted_sum(Type type,
                           const protocol::low_latency::Summands<protocol::AnyGroup>& summands,
                           std::byte* to) {
    using protocol::kVectorBytes;
    summands.packet_layout.for_runs(
        summands.first_vector * kVectorBytes, summands.last_vector * kVectorBytes,
        [&](int offset, int bytes) {
          std::array<const std::byte*, kMaxTopK> rows{};
          std::array<float, kMaxTopK> weights{};
          int count = 0;
          for (int k = 0; k < summands.count; ++k) {
            if (!summands.present(k)) continue;
            rows[count] = summands.row(k) + summands.packet_layout(offset);
            weights[count++] = summands.list[k].weight;
          }
          before_sum();
          sum_rows(type, std::span(rows).first(count), bytes, to + offset, weights.data());
        });
  }

 private:
#ifdef SHUTTLE_TEST_HOOKS
  static void store(void* to, const void* from, std::size_t bytes) {
    hooks::store(to, from, bytes);
  }
  static void before_sum() { hooks::step(); }
#else
  static void store(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }
  static void before_sum() {}
#endif

  static void write(std::byte* slot, PacketLayout packet_layout, int offset,
                    std::span<const std::byte> bytes) {
    packet_layout.for_runs(offset, offset + static_cast<int>(bytes.size()),
                           [&](int first, int count) {
                             store(slot + packet_layout(first), &bytes[first - offset], count);
                           });
  }

  static constexpr int kMaxChannels = protocol::low_latency::kCopyPieceBytes / 2;

  const std::byte* fetched_ = nullptr;
  int bytes_ = 0;
};
static_assert(protocol::low_latency::Mover<LowLatencyMover>);

}  // namespace shuttle::cpu
