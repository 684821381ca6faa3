// A group that makes one call of each kind, and the damage to its messages.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shuttle/communicator.hpp"

namespace shuttle::test::fuzz {

enum class Stage : std::uint8_t {
  kPlan,
  kDispatch,
  kCombine,
  kLowLatencyDispatch,
  kLowLatencyCombine,
  kBalance
};  // In this order.

enum class MessageKind : std::uint8_t {
  kAbort,      // It is raised too. The words are those of its Fault.
  kHeader,     // A CallHeader; in a low-latency call, the PackedHeader or the whole NetHeader.
  kCounts,     // Of a plan of either kind, or of a low-latency dispatch.
  kRecord,     // Of a token that is dispatched in place.
  kTokenMeta,  // Beside one in a send ring or, from another node, in an RDMA ring.
  kSlotMeta,   // Beside a row in a combine's ring.
  kGatherList,
  kEntry,       // Of a low-latency dispatch's list.
  kSlot,        // Of the staging: a row, and its scales or LogFMT's bounds.
  kPacketFlag,  // That ends a slot's or a list's first packet.
};

/// One 32-bit word of what `peer` sent, as `reader` sees it throughout a call.
struct Damage {
  Stage stage;
  MessageKind message_kind;
  int peer;
  int word;  // It wraps around.
  std::int32_t value;
  bool adds = false;  // The value to the word, in place of replacing it.
  int item = 0;       // Which record, SlotMeta, entry or slot.
  int reader = 0;
};

struct Scenario {
  int ranks = 2;
  int node_size = ranks;
  bool rails = false;
  bool eager = false;
  bool masks = false;

  // Slot k of a rank's token t names expert `rank + t + k * stride`, modulo their number.
  int tokens = 3;
  int topk = experts();
  int stride = 1;
  bool expert_major = false;
  unsigned in_heap = ~0U;  // A bit for each rank.
  bool extras = false;     // Scales, a combine's weights, FP8 and LogFMT.
  PartialSums partial_sums = PartialSums::kAll;
  bool quantizes = false;         // In the throughput dispatch.
  bool column_major = false;      // Its scales.
  std::optional<int> max_rows{};  // Beyond which rows are dropped.

  std::vector<Damage> damages{};

  [[nodiscard]] int experts() const { return kLocalExperts * ranks; }
  static constexpr int kLocalExperts = 2;
  static constexpr int kHidden = 128;
  static constexpr int kMaxCallTokens = 12;
};

/// Runs the library's stages, the same way every time, and returns each rank's error.
std::vector<std::optional<Error>> play(const Scenario& scenario);

}  // namespace shuttle::test::fuzz
