// The limits on a call's numbers, and the checks of its pointers. They throw before anything has
// been sent.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "common/failure.hpp"
#include "protocol/base/expert_placement.hpp"
#include "protocol/base/limits.hpp"
#include "protocol/format/format.hpp"
#include "runtime/health/messages.hpp"

namespace shuttle::runtime {

/// `what()` is "problem; remedy".
class BadArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

inline constexpr std::int64_t kMaxRowBytes = std::int64_t{1} << 31U;

template <typename... Parts>
void expect(bool condition, const Parts&... problem_and_remedy) {
  if (!condition) throw BadArgument(concat(problem_and_remedy...));
}

/// The range of a number, and its name in errors.
struct Limit {
  const char* name;
  std::int64_t min;
  std::int64_t max;

  /// Gives `value` back, for a caller that goes on to use it.
  std::int64_t check(std::int64_t value) const {  // NOLINT(modernize-use-nodiscard)
    if (value < min || value > max) reject(value);
    return value;
  }
  [[noreturn]] void reject(const auto& value) const {
    throw BadArgument(concat(name, " is ", value, "; it must be from ", min, " to ", max));
  }
};

inline constexpr Limit kRanksLimit{"the number of ranks", 1, protocol::kMaxRanks};
inline constexpr Limit kTokensLimit{"the number of tokens", 0, kMaxTokens};
inline constexpr Limit kExpertsLimit{"the number of experts", 1, protocol::kMaxExperts};
inline constexpr Limit kTopKLimit{"top-k", 1, kMaxTopK};
inline constexpr Limit kAlignmentLimit{"the alignment", 1, kMaxAlignment};
// Row numbers are 32-bit, and the largest stands for any count that has overflowed.
inline constexpr Limit kRowsLimit{"the number of rows to receive", 0, INT32_MAX - 1};
inline constexpr Limit kMaxRowsLimit{"max_rows", kRowsLimit.min, kRowsLimit.max};
inline constexpr Limit kReplicasLimit{"the number of replicas", 1, protocol::kMaxExperts - 1};
inline constexpr Limit kMinRowsLimit{"min_rows", kRowsLimit.min, kRowsLimit.max};
inline constexpr Limit kSmsLimit{"the number of SMs", 1, INT32_MAX - 1};
inline constexpr Limit kGateSmsLimit{"the gate's number of SMs", kSmsLimit.min, kSmsLimit.max};
inline constexpr Limit kGateTargetLimit{"the gate's target", 0, UINT32_MAX};
inline constexpr Limit kBlockRowsLimit{"the number of rows in a gate's block", 1, INT32_MAX};
inline constexpr Limit kMaxTokensLimit{"max_tokens", 1, kMaxLowLatencyTokens};
inline constexpr Limit kLowLatencyHiddenLimit{"the hidden size", 1, kMaxLowLatencyHidden};

inline void expect_range(const char* name, std::int64_t value, std::int64_t min, std::int64_t max) {
  Limit{name, min, max}.check(value);
}

/// An array of `elements`, aligned to `alignment` bytes.
inline void expect_array(const char* name, const void* data, std::int64_t elements, int alignment) {
  if (elements == 0) return;
  expect(data != nullptr, name, " is null; pass an array");
  expect(reinterpret_cast<std::uintptr_t>(data) % alignment == 0, name, " is at address ", data,
         "; align it to ", alignment, " bytes");
}

inline void expect_ids(const ExpertIds& ids, std::int64_t tokens) {
  expect(ids.type == Type::kInt32 || ids.type == Type::kInt64, "the expert ids are ",
         name_of(ids.type), "; pass int32 or int64");
  kTopKLimit.check(ids.topk);
  expect_array("the array of expert ids", ids.data, tokens, size_of(ids.type));
}

inline protocol::IdArray<const void> id_array(const ExpertIds& ids) {
  return {ids.data, ids.type == Type::kInt64};
}

/// The row of a format that a dispatch, or else a low-latency combine, can send such rows in.
inline const protocol::Format& checked_format(Quantization id, bool dispatches, Type type,
                                              std::int64_t hidden) {
  expect(static_cast<std::size_t>(id) < protocol::kFormatCount,
         "the quantisation is unknown; pass a named one");
  const protocol::Format& format = protocol::format_of(id);
  if (id == Quantization::kNone) return format;
  expect(dispatches ? format.in_dispatch : format.in_combine, "a ",
         dispatches ? "dispatch" : "combine", " cannot send ", format.words, "; pass ",
         dispatches ? "a format with scales" : "'fp8' or 'logfmt'");
  expect(type == Type::kBFloat16, "x is ", name_of(type), "; pass bfloat16 for ", format.words);
  expect(hidden % format.grain() == 0, "the hidden size is ", hidden, "; ", format.words,
         " needs a multiple of ", format.grain(), ", so pad it or send bfloat16");
  return format;
}

inline protocol::Encoding checked_encoding(const protocol::Format& format,
                                           const float* global_scale) {
  if (format.has_global_scale) {
    expect(global_scale != nullptr, format.words, " needs a global scale; pass one float32");
    expect_array("the global scale", global_scale, 1, sizeof(float));
  } else {
    expect(global_scale == nullptr,
           "there is a global scale, but no rows are quantised with one; leave it out");
  }
  return {format.id, global_scale};
}

inline std::int64_t checked_row_bytes(std::int64_t hidden, Type type) {
  expect_range("the hidden size", hidden, 1, kMaxRowBytes / size_of(type));
  const std::int64_t bytes = hidden * size_of(type);
  expect(bytes % kRowAlignment == 0, "the hidden size is ", hidden, ", so a row of ", name_of(type),
         " has ", bytes,
         " bytes; a row must be a multiple of 16 bytes, so pad it to a multiple of ",
         kRowAlignment / size_of(type), " elements");
  return bytes;
}

}  // namespace shuttle::runtime
