// What the host gives the stages of a low-latency call. Its send and its receive get the same.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/format/scale_layout.hpp"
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
  Encoding encoding;
  const std::byte* x;
  IdArray<const void> ids;
  std::byte* x_out;
  std::int64_t* waits;
  PacketLayout packet_layout;

  int pending_slot;  // An index into `State::pending_slots`.
  bool send;         // The halves to run.
  bool receive;
};

/// In a slot a row's values are followed by the words of its scales, and then by its token's scale.
struct DispatchArgs : CommonArgs {
  int data_bytes;                // Of a row's values, in a slot and in the output.
  int scale_words;               // 0 if they are not quantised.
  int extra_words;               // Those and the token's scale, if there is one.
  std::uint32_t last_word_mask;  // The bytes of the last word that hold scales.
  DispatchStaging staging;
  std::array<RowSplit, kMaxSteps> token_splits;  // With pieces of one step, of two, and so on.
  RowSplit row_split;

  // What the caller has quantised, or null. The words from `first_given` on come from these.
  const std::uint32_t* scales;
  const std::uint32_t* token_scales;
  int first_given;

  ScaleIndex scale_index;
  std::uint32_t* scales_out;
  std::uint32_t* token_scales_out;
  std::int32_t* counts;
  std::int32_t* source_tokens;
  std::int64_t* runs;
  std::int32_t* total_counts;

  [[nodiscard]] int wire_bytes() const { return data_bytes + kScaleWordBytes * extra_words; }
};

/// As the public `Gate`.
struct GateArgs {
  const std::uint32_t* counters;
  std::uint32_t target;
  bool by_expert;          // An expert's counter is then awaited even if it has no rows.
  FastDivisor block_rows;  // By expert, the capacity.
  FastDivisor by_capacity;
  int blocks;  // Of one expert.
  int sms;     // 0 without a gate.
};

struct CombineArgs : CommonArgs {
  Type type;
  std::int64_t row_stride;  // In bytes.
  CombineStaging staging;
  RowSplit split;
  int sent_extent;  // The offset in its slot at which a row's put ends.
  int send_buffer_slots;
  const Return* to_send;  // The handle's `returns` or, with a gate, its `unsent`.
  const float* weights;
  bool* incomplete;
  GateArgs gate;
};

}  // namespace shuttle::protocol::low_latency
