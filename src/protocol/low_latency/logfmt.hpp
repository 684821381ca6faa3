// How a row in LogFMT lies in its slot, and how it is sent and summed.
//
// A row is split into *stretches* of several groups, and a stretch is encoded only if all its
// groups allow it. An encoded stretch holds the low byte of every code, and then the other two bits
// of each. Its groups' bounds follow the row in its slot, and are zero for a stretch that was left
// as it is. What such a stretch has beyond an encoded one's length *spills* to the slot's start, so
// that a row with no spill crosses the network as one shorter put.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "protocol/format/logfmt.hpp"
#include "protocol/low_latency/mover.hpp"

namespace shuttle::protocol::low_latency::logfmt {

inline constexpr int kValues = kVectorBytes / 2;  // In a vector.
inline constexpr int kGroupVectors = protocol::logfmt::kGroupChannels / kValues;
inline constexpr int kMaxStretchVectors = 1024 / kValues;

using Values = std::array<BFloat16::Stored, kValues>;

using protocol::logfmt::Bounds;
using protocol::logfmt::Grid;

/// Where the parts of a row lie in its slot.
class Wire {
 public:
  SHUTTLE_HD Wire(int hidden, PacketLayout packet_layout)
      : packet_layout_(packet_layout),
        vectors_(hidden / kValues),
        stretch_(vectors_ % kMaxStretchVectors == 0 ? kMaxStretchVectors : kMaxStretchVectors / 2) {
  }

  [[nodiscard]] SHUTTLE_HD int vectors() const { return vectors_; }
  [[nodiscard]] SHUTTLE_HD int stretch() const { return stretch_; }
  /// What is left of a row after its last whole stretch is never encoded, and has no bounds.
  [[nodiscard]] SHUTTLE_HD bool has_bounds(int vector) const {
    return vector < vectors_ - vectors_ % stretch_;
  }
  [[nodiscard]] SHUTTLE_HD int bounds(int vector) const {
    return packet_layout_(vectors_ * kVectorBytes + vector / kGroupVectors * 4);
  }
  [[nodiscard]] SHUTTLE_HD int low_bytes(int vector) const {
    return packet_layout_(start(vector) + vector % stretch_ * kValues);
  }
  [[nodiscard]] SHUTTLE_HD int high_bits(int vector) const {
    return packet_layout_(start(vector) + stretch_ * kValues + vector % stretch_ * 2);
  }
  /// Of a vector that is not encoded.
  [[nodiscard]] SHUTTLE_HD int plain(int vector) const {
    if (!has_bounds(vector)) return packet_layout_(vector * kVectorBytes);
    const int offset = vector % stretch_ * kVectorBytes;
    return packet_layout_(offset < kept() ? start(vector) + offset
                                          : vector / stretch_ * spilt() + offset - kept());
  }

  /// The bytes at the start of a slot that only spills use, if the slot has no packet flags.
  [[nodiscard]] SHUTTLE_HD int spill_bytes() const { return vectors_ / stretch_ * spilt(); }

 private:
  // Bytes of one stretch.
  [[nodiscard]] SHUTTLE_HD int kept() const { return stretch_ * (kValues + 2); }
  [[nodiscard]] SHUTTLE_HD int spilt() const { return stretch_ * kVectorBytes - kept(); }
  [[nodiscard]] SHUTTLE_HD int start(int vector) const {
    return spill_bytes() + vector / stretch_ * kept();
  }

  PacketLayout packet_layout_;
  int vectors_;
  int stretch_;
};

/// One warp's scratch.
struct Scratch {
  std::array<Bounds, kMaxStretchVectors> vectors;
  std::array<Bounds, kMaxStretchVectors / kGroupVectors> groups;
};

namespace detail {

/// Fills in the groups' bounds, and returns whether all are encodable.
template <Warp W>
SHUTTLE_HD bool measure(const W& warp, const std::byte* row, int first, int vectors,
                        Scratch& scratch) {
  pipeline(
      warp, vectors, [&](int i) { return load_vector(row, first + i); },
      [&](int i, const Vector& vector) {
        Bounds bounds{BFloat16::kMagnitude, 0};
        for (const auto value : std::bit_cast<Values>(vector)) {
          const auto magnitude = static_cast<BFloat16::Stored>(value & BFloat16::kMagnitude);
          bounds.include({magnitude, magnitude});
        }
        scratch.vectors[i] = bounds;
      });
  warp.sync();  // Also: nobody still reads the last stretch's groups.
  bool encodable = true;
  for (const int group : strided(warp, vectors / kGroupVectors)) {
    Bounds bounds = scratch.vectors[group * kGroupVectors];
    for (int i = 1; i < kGroupVectors; ++i)
      bounds.include(scratch.vectors[group * kGroupVectors + i]);
    scratch.groups[group] = bounds;
    encodable &= bounds.encodable();
  }
  return warp.all(encodable);
}

/// A vector's values as they arrived.
SHUTTLE_HD std::array<float, kValues> read(const Wire& wire, const std::byte* slot, int vector) {
  std::array<float, kValues> values{};
  const Bounds bounds =
      wire.has_bounds(vector) ? load_whole<Bounds>(slot + wire.bounds(vector)) : Bounds{};
  if (bounds.largest == 0) {
    const auto plain = load_whole<Values>(slot + wire.plain(vector));
    SHUTTLE_UNROLL
    for (int i = 0; i < kValues; ++i) values[i] = BFloat16::widen(plain[i]);
    return values;
  }
  const auto low = load_whole<std::uint64_t>(slot + wire.low_bytes(vector));
  const std::uint32_t high = load_whole<std::uint16_t>(slot + wire.high_bits(vector));
  const Grid grid(bounds);
  SHUTTLE_UNROLL
  for (int i = 0; i < kValues; ++i) {
    values[i] = grid.decode((low >> (8 * i) & 0xffU) | (high >> (2 * i) & 3U) << 8U);
  }
  return values;
}

}  // namespace detail

struct Sent {
  int bytes;
  bool spilled;
};

/// Writes the stretch of `row` that starts at vector `first` to `slot`.
template <Warp W>
SHUTTLE_HD Sent send_stretch(const W& warp, const Wire& wire, const std::byte* row, int first,
                             std::byte* slot, Scratch& scratch) {
  const int vectors = min(wire.stretch(), wire.vectors() - first);
  const bool bounded = wire.has_bounds(first);
  const bool encoded = bounded && detail::measure(warp, row, first, vectors, scratch);
  for (const int i : strided(warp, vectors)) {
    const int vector = first + i;
    const Bounds bounds = encoded ? scratch.groups[i / kGroupVectors] : Bounds{};
    if (bounded && i % kGroupVectors == 0) store_whole(slot + wire.bounds(vector), bounds);
    const Vector plain = load_vector(row, vector);
    if (!encoded) {
      plain.store(slot + wire.plain(vector));
      continue;
    }
    const Grid grid(bounds);
    const auto values = std::bit_cast<Values>(plain);
    std::uint64_t low = 0;
    std::uint32_t high = 0;
    SHUTTLE_UNROLL
    for (int k = 0; k < kValues; ++k) {
      const std::uint32_t code = grid.encode(values[k]);
      low |= std::uint64_t{code & 0xffU} << (8 * k);
      high |= code >> 8U << (2 * k);
    }
    store_whole(slot + wire.low_bytes(vector), low);
    store_whole(slot + wire.high_bits(vector), static_cast<std::uint16_t>(high));
  }
  return {vectors * (encoded ? kValues + 2 : kVectorBytes) +
              (bounded ? vectors / kGroupVectors * 4 : 0),
          bounded && !encoded};
}

/// A mover's `weighted_sum`, for slots in this format.
template <ThreadSet C, Variant V>
SHUTTLE_HD void weighted_sum(const C& threads, const Wire& wire, const Summands<V>& summands,
                             std::byte* to) {
  for (const int offset : strided(threads, summands.last_vector - summands.first_vector)) {
    const int vector = summands.first_vector + offset;
    std::array<float, kValues> totals{};
    for (const int k : range(summands.count)) {
      if (!summands.present(k)) continue;
      const auto values = detail::read(wire, summands.row(k), vector);
      SHUTTLE_UNROLL
      for (int i = 0; i < kValues; ++i) {
        totals[i] = add_product(totals[i], values[i], summands.list[k].weight);
      }
    }
    Values rounded{};
    SHUTTLE_UNROLL
    for (int i = 0; i < kValues; ++i) rounded[i] = BFloat16::narrow(totals[i]);
    store_vector(to, vector, std::bit_cast<Vector>(rounded));
  }
}

}  // namespace shuttle::protocol::low_latency::logfmt
