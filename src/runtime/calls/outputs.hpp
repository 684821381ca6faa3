// The shape and type of every tensor that a call allocates. PyTorch's compiler gets the same table.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/base/expert_placement.hpp"
#include "protocol/format/format.hpp"
#include "runtime/calls/framework.hpp"

namespace shuttle::runtime {

/// The sizes of one call.
struct Sizes {
  std::int64_t tokens = 0;  // That this rank sends.
  std::int64_t rows = 0;    // That it receives; in the low-latency mode, for each expert.
  std::int64_t hidden = 0;
  std::int64_t scale_columns = 0;
  std::int64_t topk = 0;
  std::int64_t experts = 0;
  std::int64_t local_experts = 0;
  std::int64_t replicas = 0;
  std::int64_t ranks = 0;
  std::int64_t nodes = 0;
  std::int64_t route_words = 0;
  std::int64_t one = 1;
};

struct Dim {
  const char* name = nullptr;
  std::int64_t Sizes::* size = nullptr;
};

struct OutputSpec {
  const char* name;
  DType dtype;
  std::array<Dim, kMaxDims> dims;  // Those that it lacks are left empty.
  Placing placing = Placing::kOrdinary;
  bool column_major = false;  // In the last two dimensions.
};

namespace outputs {

inline constexpr DType kLikeInput = DType::kOther;

inline constexpr Dim kTokens{"tokens", &Sizes::tokens};
inline constexpr Dim kRows{"rows", &Sizes::rows};
inline constexpr Dim kHidden{"hidden", &Sizes::hidden};
inline constexpr Dim kScaleColumns{"scale_columns", &Sizes::scale_columns};
inline constexpr Dim kTopK{"topk", &Sizes::topk};
inline constexpr Dim kExperts{"experts", &Sizes::experts};
inline constexpr Dim kLocal{"local_experts", &Sizes::local_experts};
inline constexpr Dim kReplicas{"replicas", &Sizes::replicas};
inline constexpr Dim kRanks{"ranks", &Sizes::ranks};
inline constexpr Dim kNodes{"nodes", &Sizes::nodes};
inline constexpr Dim kRouteWords{"route_words", &Sizes::route_words};
inline constexpr Dim kOne{"one", &Sizes::one};

// Layout.
inline constexpr OutputSpec kPerRank{"tokens_per_rank", DType::kInt32, {kRanks}};
inline constexpr OutputSpec kPerNode{"tokens_per_node", DType::kInt32, {kNodes}};
inline constexpr OutputSpec kPerExpert{"tokens_per_expert", DType::kInt32, {kExperts}};
inline constexpr OutputSpec kInRank{"token_in_rank", DType::kBool, {kTokens, kRanks}};

// A routing map's ids, whose weights are kTokenWeights, and the way back.
inline constexpr OutputSpec kListedIds{"listed_ids", DType::kInt64, {kTokens, kTopK}};
inline constexpr OutputSpec kProbs{"probs", DType::kFloat32, {kTokens, kExperts}};

// Both dispatches. No tensor that a caller may edit shares the storage of the routes.
inline constexpr OutputSpec kRoutes{"routes", DType::kInt32, {kRouteWords}};
inline constexpr OutputSpec kCounts{"counts", DType::kInt32, {kLocal}};

// Throughput dispatch. Peers write the first two.
inline constexpr OutputSpec kX{"x", kLikeInput, {kRows, kHidden}, Placing::kHeap};
inline constexpr OutputSpec kScales{
    "scales", kLikeInput, {kRows, kScaleColumns}, Placing::kHeapIfLarge};
inline constexpr OutputSpec kColumnMajorScales{
    "column_major_scales", kLikeInput, {kRows, kScaleColumns}, Placing::kOrdinary, true};
inline constexpr OutputSpec kIds{"ids", kLikeInput, {kRows, kTopK}};
inline constexpr OutputSpec kSlotWeights{"slot_weights", DType::kFloat32, {kRows, kTopK}};
inline constexpr OutputSpec kTokenRows{"token_rows", DType::kInt32, {kRows, kTopK}};
inline constexpr OutputSpec kRowWeights{"row_weights", DType::kFloat32, {kRows}};
inline constexpr OutputSpec kSourceTokens{"source_tokens", DType::kInt32, {kRows}};
inline constexpr OutputSpec kPaddedCounts{"padded_counts", DType::kInt64, {kLocal}};
inline constexpr OutputSpec kSourceEnds{"source_ends", DType::kInt32, {kRanks, kRanks}};
inline constexpr OutputSpec kOverflowed{"overflowed", DType::kBool, {}};
inline constexpr OutputSpec kOverflowedHere{"overflowed_here", DType::kInt32, {kOne}};

// A balance plan, whose memory is kRoutes, and its transfers. `hidden` is an expert's elements.
inline constexpr OutputSpec kPhysicalIds{"physical_ids", kLikeInput, {kTokens, kTopK}};
inline constexpr OutputSpec kSlotExperts{"slot_experts", DType::kInt32, {kRanks, kReplicas}};
inline constexpr OutputSpec kRankRows{"rank_rows", DType::kInt64, {kRanks}};
inline constexpr OutputSpec kSlots{"slots", kLikeInput, {kReplicas, kHidden}};
inline constexpr OutputSpec kExpertGradients{"expert_gradients", kLikeInput, {kLocal, kHidden}};

// Low-latency dispatch.
inline constexpr OutputSpec kPackedX{"packed_x", kLikeInput, {kLocal, kRows, kHidden}};
inline constexpr OutputSpec kPackedScales{
    "packed_scales", kLikeInput, {kLocal, kRows, kScaleColumns}};
inline constexpr OutputSpec kPackedColumnMajorScales{"packed_column_major_scales",
                                                     kLikeInput,
                                                     {kLocal, kRows, kScaleColumns},
                                                     Placing::kOrdinary,
                                                     true};
inline constexpr OutputSpec kPackedTokenScales{
    "packed_token_scales", DType::kFloat32, {kLocal, kRows}};
inline constexpr OutputSpec kPackedSources{"packed_sources", DType::kInt32, {kLocal, kRows}};
inline constexpr OutputSpec kRuns{"runs", DType::kInt64, {kLocal, kRanks}};

// Both combines.
inline constexpr OutputSpec kSums{"sums", kLikeInput, {kTokens, kHidden}};
inline constexpr OutputSpec kTokenWeights{"token_weights", DType::kFloat32, {kTokens, kTopK}};
inline constexpr OutputSpec kIncomplete{"incomplete", DType::kBool, {kTokens}};

inline constexpr OutputSpec kMasks{"masks", DType::kInt32, {kRanks}};

/// Those that PyTorch's operators return.
inline constexpr std::array kOfOperators{
    &kRoutes,       &kCounts,         &kX,           &kScales,       &kIds,
    &kSlotWeights,  &kTokenRows,      &kRowWeights,  &kSourceTokens, &kSums,
    &kTokenWeights, &kOverflowed,     &kPhysicalIds, &kSlotExperts,  &kRankRows,
    &kSlots,        &kExpertGradients};

}  // namespace outputs

/// `like` gives the dtype of an output that has none of its own.
inline TensorRef allocate(Framework& framework, const OutputSpec& spec, const Sizes& sizes,
                          const TensorRef& like = {}) {
  const DType dtype = spec.dtype == outputs::kLikeInput ? like.dtype : spec.dtype;
  Allocation allocation{dtype, like.object, like.item_bytes, spec.placing, 0, {}, {}};
  for (const Dim& dim : spec.dims) {
    if (dim.size != nullptr) allocation.shape[allocation.dims++] = sizes.*dim.size;
  }
  std::int64_t stride = 1;
  for (int i = allocation.dims - 1; i >= 0; --i) {
    const bool swapped = spec.column_major && i >= allocation.dims - 2;
    const int dim = swapped ? 2 * allocation.dims - 3 - i : i;
    allocation.strides[dim] = stride;
    stride *= allocation.shape[dim];
  }
  if (spec.column_major && allocation.dims == 2) {  // TMA needs each column to start on 16 bytes.
    allocation.strides[1] =
        protocol::round_up<std::int64_t>(sizes.rows, kRowAlignment / like.item_bytes);
  }
  return framework.allocate(allocation);
}

/// What quantised rows and their scales are like, for `allocate`.
struct QuantisedLike {
  TensorRef x;
  TensorRef scales;

  QuantisedLike(const protocol::Format& format, std::int64_t hidden)
      : x{.dtype = format.element_bits == 8 ? DType::kFloat8E4M3 : DType::kUInt8,
          .shape = {0, format.value_bytes(hidden)}},
        scales{.dtype = format.stored_scale_bytes == 1 ? DType::kInt32 : DType::kFloat32,
               .item_bytes = protocol::kScaleWordBytes,
               .shape = {0, format.scale_words(hidden)}} {}
};

/// The sizes that follow from a communicator and a number of experts.
inline Sizes sizes_of(const Communicator& communicator, int experts) {
  const int ranks = communicator.ranks();
  return {.experts = experts,
          .local_experts = protocol::Placement{experts, ranks}.count(communicator.rank()),
          .ranks = ranks,
          .nodes = ranks / communicator.ranks_per_node()};
}

}  // namespace shuttle::runtime
