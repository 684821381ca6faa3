#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "backend/cpu/quantise.hpp"
#include "backend/cpu/sum.hpp"
#include "protocol/low_latency/mover.hpp"

namespace shuttle::cpu {

class LowLatencyMover {
  using PacketLayout = protocol::low_latency::PacketLayout;

 public:
  void fetch(const std::byte* from, int bytes, bool /*quantised*/) {
    fetched_ = from;
    bytes_ = bytes;
  }

  template <typename To>
  void scatter(int count, To to, int offset) const {
    for (int i = 0; i < count; ++i) store(to(i) + offset, fetched_, bytes_);
  }

  template <typename To>
  void scatter_fp8(int count, To to, PacketLayout packet_layout, int offset, int scales_offset,
                   bool power_of_two) const {
    std::array<std::uint8_t, kMaxChannels> values;
    std::array<float, kMaxChannels / kGroupChannels> scales;
    const int groups = bytes_ / 2 / kGroupChannels;
    quantise(fetched_, groups, power_of_two, values.data(), scales.data());
    for (int i = 0; i < count; ++i) {
      write(to(i), packet_layout, offset, std::as_bytes(std::span(values).first(bytes_ / 2)));
      write(to(i), packet_layout, scales_offset, std::as_bytes(std::span(scales).first(groups)));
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

  static constexpr int kGroupChannels = protocol::kGroupChannels;
  static constexpr int kMaxChannels = protocol::low_latency::kMaxPieceBytes / 2;

  const std::byte* fetched_ = nullptr;
  int bytes_ = 0;
};
static_assert(protocol::low_latency::Mover<LowLatencyMover>);

}  // namespace shuttle::cpu
