// Checks of a public call's arguments. They throw before anything has been sent.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "common/failure.hpp"
#include "protocol/base/expert_placement.hpp"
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

inline void expect_range(const char* name, std::int64_t value, std::int64_t least,
                         std::int64_t most) {
  expect(value >= least && value <= most, name, " is ", value, "; it must be from ", least, " to ",
         most);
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
  expect_range("top-k", ids.topk, 1, kMaxTopK);
  expect_array("the array of expert ids", ids.data, tokens, size_of(ids.type));
}

inline protocol::IdArray<const void> id_array(const ExpertIds& ids) {
  return {ids.data, ids.type == Type::kInt64};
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
