// What a stage knows of its group at compile time. The protocol is written once for every group,
// and in each variant the branches that cannot be taken fold away. A stage's arguments are the same
// in all of them.
#pragma once

#include <concepts>

#include "protocol/base/limits.hpp"
#include "protocol/base/platform.hpp"

namespace shuttle::protocol {

/// Decides everything at run time. The host and the CPU's stages use this one.
struct AnyGroup {
  static constexpr bool kMaySpanNodes = true;
  static constexpr bool kMustSpanNodes = false;
  static constexpr bool kMayMask = true;
  // What a block's scratch memory must have room for.
  static constexpr int kRanks = kMaxRanks;
  static constexpr int kNodes = kMaxNodes;

  /// The format in which a call encodes its rows, given the one in its arguments.
  SHUTTLE_HD static constexpr Quantization format(Quantization given) { return given; }
};

struct AcrossNodes : AnyGroup {
  static constexpr bool kMustSpanNodes = true;
};

struct OneNode : AnyGroup {
  static constexpr bool kMaySpanNodes = false;
  static constexpr int kRanks = kMaxRanksPerNode;
  static constexpr int kNodes = 1;
};

/// For the low-latency kernels, so that a call pays neither for masks nor for other formats.
template <Quantization kFormat>
struct Unmasked : OneNode {
  static constexpr bool kMayMask = false;

  SHUTTLE_HD static constexpr Quantization format(Quantization /*given*/) { return kFormat; }
};

template <typename T>
concept Variant = std::derived_from<T, AnyGroup>;

}  // namespace shuttle::protocol
