// What a rank tells every other at the start of a collective call.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/base/platform.hpp"

namespace shuttle::protocol {

enum class Operation : std::uint8_t {
  kLayout,
  kPlan,
  kDispatch,
  kCombine,
  kBalance,
  kLowLatencyDispatch,
  kLowLatencyCombine,
};

SHUTTLE_HD constexpr bool is_low_latency(Operation operation) {
  return operation >= Operation::kLowLatencyDispatch;
}

/// The fields on which all ranks must agree. The first that differs is the one reported.
enum class Field : std::uint8_t {
  kSequence,  // See `sequence.hpp`.
  kOperation,
  // The plan or dispatch that the handle came from. It precedes the shapes, since a wrong handle
  // would explain a difference in any of them.
  kHandle,
  kType,
  kHidden,
  kScaleType,
  kScaleColumns,
  kExperts,
  kTopK,
  kOrder,
  kAlignment,
  kWeights,  // Whether they travel along; in the low-latency mode, whether token scales do.
  kMaxTokens,
  kWireFormat,  // A Quantization.
  kBackward,    // Whether a backward pass is to follow.
  kPartialSums,
};
inline constexpr int kFields = static_cast<int>(Field::kPartialSums) + 1;

/// The value of an offset whose tensor is not in the heap.
inline constexpr std::int64_t kNotInHeap = -1;

struct CallHeader {
  std::array<std::int64_t, kFields> fields;

  // The tensor that receives a dispatch, or that a combine reads.
  std::int64_t rows_needed;
  std::int64_t rows_held;
  std::int64_t x_offset;
  std::int64_t scales_offset;

  SHUTTLE_HD std::int64_t& operator[](Field field) { return fields[static_cast<int>(field)]; }
  SHUTTLE_HD std::int64_t operator[](Field field) const { return fields[static_cast<int>(field)]; }
};

}  // namespace shuttle::protocol
