// The arguments of the low-latency calls in communicator.hpp. Below, `local` is the number of this
// rank's experts, and `capacity` is ranks * max_tokens: the most rows that one expert can get.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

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
  const float* global_scale = nullptr;  // One float, to quantise to NVFP4. Ranks need not agree.
  /// [tokens, words]. With these, `x` is in the format of `quantization` already, and `hidden`
  /// still counts channels. Ranks need not agree on who quantises.
  std::optional<const void*> scales{};
  /// [tokens], with any quantisation. They travel along, on all ranks or on none.
  std::optional<const float*> token_scales{};
};

/// An expert's rows are packed from 0, by source rank and then by token. Later ones are not
/// written.
struct LowLatencyDispatchOutput {
  void* x = nullptr;               // [local, capacity, hidden]
  void* scales = nullptr;          // In `scale_layout`.
  std::int32_t* counts = nullptr;  // [local]

  // Each of these is optional.
  std::int32_t* source_tokens = nullptr;  // [local, capacity]: each row's index on its source.
  std::int64_t* runs = nullptr;           // [local, ranks]: a source's first row << 32 | its rows.
  std::int32_t* total_counts = nullptr;   // [local]; `counts` is added to it.
  std::int64_t* waits = nullptr;          // [ranks]; GPU cycles (CPU: ns) waited are added to it.

  std::optional<ScaleLayout> scale_layout{};  // Default: tiled for NVFP4, and else column-major.
  float* token_scales = nullptr;              // [local, capacity], if the input has them.
};

/// Lets a combine start while another stream's kernel still writes its input. That kernel adds to a
/// counter, with release order, after it has written rows. A row is read only once its counter
/// *equals* `target`. The caller zeroes the counters, and the combine never writes them.
struct Gate {
  const std::uint32_t* counters = nullptr;
  std::uint32_t target = 0;
  /// With 0, local expert e has counter e, and all are awaited. Otherwise its rows from b *
  /// `block_rows` have counter e * ceil(capacity / block_rows) + b, which is awaited if there are
  /// any.
  int block_rows = 0;
  int sms = 3;  // The most that the send takes until all counters have come.
};

struct LowLatencyCombineInput {
  const void* x = nullptr;  // [local, capacity, hidden], in the rows that dispatch gave.
  std::int64_t hidden = 0;
  Type type = Type::kBFloat16;     // Or kFloat16 or kFloat32.
  std::int64_t row_stride = 0;     // Of `x`, in elements. Default: `hidden`.
  const float* weights = nullptr;  // [tokens, topk]. The receive reads this and `ids`.
  ExpertIds ids{};                 // Each -1, or dispatched for its token. Default: as dispatched.
  bool logfmt = false;             // Short for the quantisation kLogFmt.
  Quantization quantization = Quantization::kNone;  // Or kPlain or kLogFmt, for bfloat16.
  std::optional<Gate> gate{};                       // Ranks need not agree on this.
};

struct LowLatencyCombineOutput {
  void* x = nullptr;              // [tokens, hidden]
  std::int64_t* waits = nullptr;  // As in dispatch.
  bool* incomplete = nullptr;     // Optional, [tokens]: whether a masked rank's row is missing.
};

/// Names a call that has sent and has yet to receive.
enum class Ticket : std::uint64_t { kNone };  // NOLINT(performance-enum-size): it counts calls.

}  // namespace shuttle
