// The header of a low-latency call. It says as much as a CallHeader in four words, which a receiver
// compares in a few instructions.
#pragma once

#include <cstdint>

#include "protocol/base/limits.hpp"
#include "protocol/format/format.hpp"
#include "protocol/state/call_header.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol {

struct alignas(32) PackedHeader {
  std::uint64_t fields;  // The fields that the host knows, as bit fields.
  std::uint64_t sequence;
  std::uint64_t handle;
  // With masks a signal can come without a new header. This tells the receiver that it is an old
  // one.
  std::uint64_t epoch;

  SHUTTLE_HD static constexpr int bits_of(Field field) {
    switch (field) {
      case Field::kOperation:
        return 3;
      case Field::kType:
        return 2;
      case Field::kHidden:
        return 20;
      case Field::kExperts:
        return 12;
      case Field::kTopK:
      case Field::kWireFormat:
        return 5;
      case Field::kWeights:
        return 1;
      case Field::kMaxTokens:
        return 15;
      default:
        return 0;
    }
  }

  SHUTTLE_HD static constexpr int first_bit(Field field) {
    int bit = 0;
    for (int i = 0; i < static_cast<int>(field); ++i) bit += bits_of(static_cast<Field>(i));
    return bit;
  }

  /// Sizes are stored less 1, which saves each a bit.
  SHUTTLE_HD static constexpr int least_of(Field field) {
    return field == Field::kHidden || field == Field::kExperts || field == Field::kTopK ||
                   field == Field::kMaxTokens
               ? 1
               : 0;
  }

  static constexpr std::uint64_t pack(Field field, std::int64_t value) {
    return static_cast<std::uint64_t>(value - least_of(field)) << first_bit(field);
  }

  [[nodiscard]] SHUTTLE_HD std::int64_t operator[](Field field) const {
    if (field == Field::kSequence) return static_cast<std::int64_t>(sequence);
    if (field == Field::kHandle) return static_cast<std::int64_t>(handle);
    return static_cast<std::int64_t>(fields >> first_bit(field) & ((1U << bits_of(field)) - 1)) +
           least_of(field);
  }
};

static_assert(PackedHeader::first_bit(static_cast<Field>(kFields)) <= 64);
static_assert(kMaxLowLatencyHidden <= 1 << PackedHeader::bits_of(Field::kHidden));
static_assert(kFormatCount <= 1 << PackedHeader::bits_of(Field::kWireFormat));
static_assert(kMaxExperts <= 1 << PackedHeader::bits_of(Field::kExperts));
static_assert(kMaxTopK <= 1 << PackedHeader::bits_of(Field::kTopK));
static_assert(kMaxLowLatencyTokens <= 1 << PackedHeader::bits_of(Field::kMaxTokens));

}  // namespace shuttle::protocol
