// The arguments of the low-latency calls in communicator.hpp. Below, `local` is the number of this
// rank's experts, and `capacity` is ranks * max_tokens: the most rows that one expert can get.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shuttle/network.hpp"
#include "shuttle/types.hpp"

namespace shuttle {

/// The largest low-latency calls that a communicator must take.
struct StagingShape {
  int ranks = 0;
  int max_tokens = 0;
  std::int64_t hidden = 0;
  int topk = kMaxTopK;
  Type type = Type::kBFloat16;  // Of the rows before any quantisation.
  /// Rails and eager delivery take more. Rails count on nodes of 8 unless they are given a size.
  NetworkOptions network{};
  bool masks = false;         // They take up to `ranks` times as much,
  int experts = kMaxExperts;  // or less if a rank has fewer experts than `topk`.
};

/// The `Options::staging_bytes` that holds such calls, and all smaller ones.
std::size_t staging_bytes(const StagingShape& shape);

/// A low-latency dispatch's routing. The caller fills this in and supplies the memory. Once the
/// dispatch has been received, it can be combined any number of times. A combine's receive reads it
/// too.
struct LowLatencyHandle {
  void* memory = nullptr;  // Of `low_latency_handle_bytes`.
  std::int64_t tokens = 0;
  int max_tokens = 0;  // The same on every rank, as are the next two.
  int experts = 0;
  int topk = 0;
};

struct LowLatencyDispatchInput {
  const void* x = nullptr;  // [tokens, hidden]
  std::int64_t hidden = 0;
  Type type = Type::kBFloat16;  // Or, without quantisation, kFloat16 or kFloat32.
  ExpertIds ids{};
  Quantization quantization = Quantization::kNone;
};

/// An expert's rows are packed from 0, by source rank and then by token. Later ones are not
/// written.
struct LowLatencyDispatchOutput {
  void* x = nullptr;  // [local, capacity, hidden]
  /// float [local, hidden / 128, capacity]. kUe8m0: uint32 [local, hidden / 512 rounded up,
  /// capacity], with the first of four exponents in the lowest byte.
  void* scales = nullptr;
  std::int32_t* counts = nullptr;  // [local]

  // Each of these is optional.
  std::int32_t* source_tokens = nullptr;  // [local, capacity]: each row's index on its source.
  std::int64_t* runs = nullptr;           // [local, ranks]: a source's first row << 32 | its rows.
  std::int32_t* total_counts = nullptr;   // [local]; `counts` is added to it.
  std::int64_t* waits = nullptr;          // [ranks]; GPU cycles (CPU: ns) waited are added to it.
};

struct LowLatencyCombineInput {
  const void* x = nullptr;  // [local, capacity, hidden], in the rows that dispatch gave.
  std::int64_t hidden = 0;
  Type type = Type::kBFloat16;     // Or kFloat16 or kFloat32.
  std::int64_t row_stride = 0;     // Of `x`, in elements. Default: `hidden`.
  const float* weights = nullptr;  // [tokens, topk]. The receive reads this and `ids`.
  ExpertIds ids{};                 // Each -1, or dispatched for its token. Default: as dispatched.
  bool logfmt = false;             // Send bfloat16 below 1 in ten bits, losing up to 2.2%.
};

struct LowLatencyCombineOutput {
  void* x = nullptr;              // [tokens, hidden]
  std::int64_t* waits = nullptr;  // As in dispatch.
  bool* incomplete = nullptr;     // Optional, [tokens]: whether a masked rank's row is missing.
};

/// Names a call that has sent and has yet to receive.
enum class Ticket : std::uint64_t { kNone };  // NOLINT(performance-enum-size): it counts calls.

}  // namespace shuttle
