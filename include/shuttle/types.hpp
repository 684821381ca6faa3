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

/// The format in which bfloat16 rows travel; docs/formats.md has the arithmetic. A row's scales are
/// whole 32-bit words. Those of one byte come four to a word, the first in the lowest byte, and
/// zeros fill the last word.
enum class Quantization : std::uint8_t {
  kNone,
  kPlain,       // FP8: E4M3, and for each 128 channels a float, their largest magnitude over 448.
  kPowerOfTwo,  // The same, with that rounded up to a power of two.
  kUe8m0,       // The same, with that stored as its biased exponent, in one byte.
  kLogFmt,      // Values below 1 in ten bits. Only for the low-latency combine.
  kMxFp8,       // As kUe8m0, with a scale for each 32 channels.
  kNvFp4,       // E2M1, two to a byte, and an E4M3 scale for each 16 channels.
};

/// How the words of a low-latency dispatch's scales lie in memory.
enum class ScaleLayout : std::uint8_t {
  kColumnMajor,  // [local experts, words, rows]
  kRowMajor,     // [local experts, rows, words]
  /// For one-byte scales, as Blackwell's GEMMs load them: [local experts, rows / 128 rounded up,
  /// words, 32, 4]. Row r is at [r / 128, word, r % 32, r % 128 / 32].
  kTiled,
};

/// Each token's experts, [tokens, topk]. -1 means none, and an id may repeat.
struct ExpertIds {
  const void* data = nullptr;
  Type type = Type::kInt64;  // Or kInt32.
  int topk = 0;
};

}  // namespace shuttle
