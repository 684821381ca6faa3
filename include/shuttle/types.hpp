// Limits and element types: the vocabulary that every layer of Shuttle shares.
#pragma once

#include <cstdint>

namespace shuttle {

inline constexpr int kMaxRanks = 1024;
inline constexpr int kMaxRanksPerNode = 72;
inline constexpr int kMaxNodes = 128;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTokens = 1 << 24;  // Per rank and call.
inline constexpr int kMaxLowLatencyTokens = 1 << 15;
inline constexpr int kMaxLowLatencyHidden = 1 << 20;
inline constexpr int kMaxAlignment = 1 << 16;
inline constexpr int kRowAlignment = 16;  // Bytes; holds for row sizes and for addresses.

/// Dispatch copies any of these bytewise; combine sums the first three.
enum class Type : std::uint8_t {
  kBFloat16,
  kFloat16,
  kFloat32,
  kFloat8E4M3,
  kFloat8E5M2,
  kInt32,
  kInt64,
  kByte,  // Anything else, such as pairs of FP4 values.
};

constexpr int size_of(Type type) {
  switch (type) {
    case Type::kInt64:
      return 8;
    case Type::kFloat32:
    case Type::kInt32:
      return 4;
    case Type::kBFloat16:
    case Type::kFloat16:
      return 2;
    default:
      return 1;
  }
}

/// How a rank's received rows are arranged.
enum class Order : std::uint8_t {
  kRankMajor,    // One row per token, by source rank and then by token.
  kExpertMajor,  // One row per token and local expert, by expert and then as above.
};

/// How a dispatch turns bfloat16 into E4M3, with a scale for each 128 channels.
enum class Quantization : std::uint8_t {
  kNone,
  kPlain,       // The scale is the group's largest magnitude over 448.
  kPowerOfTwo,  // That, rounded up to a power of two.
  kUe8m0,       // The same, stored as its biased exponent.
};

/// Each token's experts, [tokens, topk]. -1 means none, and an id may repeat.
struct ExpertIds {
  const void* data = nullptr;
  Type type = Type::kInt64;  // Or kInt32.
  int topk = 0;
};

}  // namespace shuttle
