// What the host gives the stages of a low-latency call. Its send and its receive get the same.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/low_latency/mover.hpp"
#include "protocol/low_latency/routes.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol::low_latency {

struct CommonArgs {
  std::uint64_t fields;  // Of its PackedHeader.
  CallRecord call_record;
  Routes routes;
  FastDivisor by_topk;
  int hidden;
  int row_bytes;  // Of `x`.
  const std::byte* x;
  IdArray<const void> ids;
  std::byte* x_out;
  std::int64_t* waits;
  PacketLayout packet_layout;

  int pending_slot;  // An index into `State::pending_slots`.
  bool send;         // The halves to run.
  bool receive;
};

struct DispatchArgs : CommonArgs {
  Quantization quantization;
  int data_bytes;  // Of a row of the output. On the wire, its FP32 scales follow.
  int groups;      // Of channels with a scale; 0 without quantisation.
  DispatchStaging staging;
  std::array<RowSplit, kMaxSteps> token_splits;  // With pieces of one step, of two, and so on.
  RowSplit row_split;

  std::uint32_t* scales_out;
  std::int32_t* counts;
  std::int32_t* source_tokens;
  std::int64_t* runs;
  std::int32_t* total_counts;

  [[nodiscard]] SHUTTLE_HD int wire_bytes() const { return data_bytes + 4 * groups; }
  [[nodiscard]] SHUTTLE_HD int scale_columns() const {
    return quantization == Quantization::kUe8m0 ? ceil_div(groups, 4) : groups;
  }
};

struct CombineArgs : CommonArgs {
  Type type;
  // If not, rows travel in LogFMT. The flag has this sense because the compiler puts the true
  // branch first, so the usual case has no jump to instructions that are yet to be fetched.
  bool verbatim;
  std::int64_t row_stride;  // In bytes.
  CombineStaging staging;
  RowSplit split;
  int send_buffer_slots;
  const float* weights;
  bool* incomplete;

  /// The offset in its slot at which a row's put ends.
  [[nodiscard]] SHUTTLE_HD int sent_extent() const {
    return packet_layout.extent(row_bytes + (verbatim ? 0 : CombineStaging::bounds_bytes(hidden)),
                                kVectorBytes);
  }
};

}  // namespace shuttle::protocol::low_latency
