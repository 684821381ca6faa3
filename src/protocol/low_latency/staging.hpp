// Where a low-latency call's bytes lie in a staging buffer. Every slot has one writer, and an
// offset that follows from the shape alone, so a sender needs neither counts nor credits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/base/expert_placement.hpp"
#include "protocol/format/logfmt.hpp"
#include "protocol/low_latency/packet_layout.hpp"

namespace shuttle::protocol::low_latency {

inline constexpr int kSlotAlignment = 128;  // Whole cache lines.

struct Shape {
  int tokens;
  int max_tokens;
  int topk;
  Placement placement;

  /// The most rows that one expert can get.
  [[nodiscard]] SHUTTLE_HD int capacity() const { return placement.ranks * max_tokens; }
  /// The most rows that one token can fill on one rank.
  [[nodiscard]] int max_rows_per_token() const {
    return min(topk, ceil_div(placement.experts, placement.ranks));
  }
};

/// One row of a dispatch's output, as its source lists it.
struct alignas(8) Entry {
  std::uint16_t token;
  std::uint16_t slot;    // One of the token's top-k slots that name the expert.
  std::uint16_t expert;  // Local to the receiver.
  std::uint16_t index;   // Among the source's rows for that expert.
};

/// What the network and masks change about a staging buffer's layout.
struct StagingOptions {
  bool spans_nodes = false;
  PacketLayout packet_layout{};
  int origins = 1;  // The ranks whose combine rows it takes: on rails, every local peer.
  /// With masks a source writes only to its own *source region* of a staging buffer, whatever the
  /// shape. A masked rank that resumes in a call that is long past then overwrites no other
  /// source's rows.
  bool source_regions = false;
  std::int64_t source_region_bytes = 0;

  static StagingOptions of(const GroupContext& context) {
    return {context.spans_nodes(),
            {context.flagged_packets()},
            context.on_rails() ? context.local_ranks() : 1,
            context.masks,
            context.masks
                ? context.staging_buffer_bytes / context.ranks / kSlotAlignment * kSlotAlignment
                : 0};
  }
};

/// Whether a dispatch's counts are at the start of its lists, and not in the NodeHeaders.
template <Variant V>
SHUTTLE_HD bool counts_in_lists(const Context<V>& context) {
  return context.spans_nodes() || context.masking();
}

/// The offsets of a dispatch. A staging buffer has a list of entries for each `pair_index`, and
/// then a slot for each source and token. With masks, each source region has a list and then its
/// slots. A send buffer has a list for each target, and then one source's slots.
class DispatchStaging {
 public:
  DispatchStaging() = default;
  DispatchStaging(const Shape& shape, int wire_bytes, const StagingOptions& options)
      : packet_layout_(options.packet_layout),
        counts_bytes_(options.spans_nodes || options.source_regions ? counts_bytes(shape.placement)
                                                                    : 0),
        list_bytes_(counts_bytes_ > 0 ? list_extent(shape.max_tokens * shape.topk)
                                      : shape.max_tokens * shape.topk * kEntryBytes),
        slot_bytes_(packet_layout_.extent(wire_bytes, kSlotAlignment)),
        lists_bytes_(
            round_up<std::int64_t>(send_buffer_list(shape.placement.ranks), kSlotAlignment)),
        slots_bytes_(std::int64_t{shape.max_tokens} * slot_bytes_),
        list_step_(options.source_regions ? options.source_region_bytes : list_bytes_),
        first_slot_(options.source_regions ? round_up(list_bytes_, kSlotAlignment) : lists_bytes_),
        source_step_(options.source_regions ? options.source_region_bytes : slots_bytes_),
        bytes_((options.source_regions ? shape.placement.ranks : 1) * first_slot_ +
               shape.placement.ranks * slots_bytes_) {}

  static int counts_bytes(const Placement& placement) {
    return round_up(4 * (ceil_div(placement.experts, placement.ranks) + 1), kVectorBytes);
  }

  [[nodiscard]] SHUTTLE_HD std::int64_t list(int pair_index) const {
    return pair_index * list_step_;
  }
  // These two are within a list.
  template <Variant V = AnyGroup>
  [[nodiscard]] SHUTTLE_HD int count(int expert) const {
    return packet_layout_.in<V>()(4 * expert);
  }
  template <Variant V = AnyGroup>
  [[nodiscard]] SHUTTLE_HD int entry(int index) const {
    return packet_layout_.in<V>()(counts_bytes_ + index * kEntryBytes);
  }
  /// The part of a list that is sent.
  [[nodiscard]] SHUTTLE_HD int list_extent(int entries) const {
    return packet_layout_.extent(counts_bytes_ + entries * kEntryBytes, kVectorBytes);
  }

  [[nodiscard]] SHUTTLE_HD std::int64_t slot(int source, int token) const {
    return first_slot_ + source * source_step_ + std::int64_t{token} * slot_bytes_;
  }
  [[nodiscard]] SHUTTLE_HD int slot_bytes() const { return slot_bytes_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  [[nodiscard]] SHUTTLE_HD std::int64_t send_buffer_list(int target) const {
    return std::int64_t{target} * list_bytes_;
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t send_buffer_slot(int token) const {
    return lists_bytes_ + std::int64_t{token} * slot_bytes_;
  }
  [[nodiscard]] std::int64_t send_buffer_bytes() const { return lists_bytes_ + slots_bytes_; }

 private:
  static constexpr int kEntryBytes = sizeof(Entry);

  PacketLayout packet_layout_;
  int counts_bytes_ = 0;
  int list_bytes_ = 0;
  int slot_bytes_ = 0;
  std::int64_t lists_bytes_ = 0;
  std::int64_t slots_bytes_ = 0;  // Of one source.
  std::int64_t list_step_ = 0;
  std::int64_t first_slot_ = 0;
  std::int64_t source_step_ = 0;
  std::int64_t bytes_ = 0;
};

/// The offsets of a combine: a slot for each of an origin's tokens and *lanes*. A row's lane is its
/// top-k slot; in a source region it is its local expert, if a rank has fewer of those. LogFMT's
/// bounds follow the row. A send buffer is a pool of such slots.
class CombineStaging {
 public:
  CombineStaging() = default;
  CombineStaging(const Shape& shape, int hidden, int row_bytes, const StagingOptions& options)
      : lanes_(options.source_regions ? shape.max_rows_per_token() : shape.topk),
        by_expert_(lanes_ < shape.topk),
        slot_bytes_(options.packet_layout.extent(row_bytes + bounds_bytes(hidden), kSlotAlignment)),
        origin_bytes_(options.origins > 1 ? slot(shape.max_tokens, 0) : 0),
        source_region_bytes_(options.source_region_bytes),
        bytes_((options.source_regions ? shape.placement.ranks : options.origins) *
               slot(shape.max_tokens, 0)) {}

  SHUTTLE_HD static int bounds_bytes(int hidden) {
    return 4 * (hidden / protocol::logfmt::kGroupChannels);
  }

  /// Where the slots of the origin with that local rank start.
  template <Variant V = AnyGroup>
  [[nodiscard]] SHUTTLE_HD std::int64_t origin(int local_rank) const {
    return V::kMaySpanNodes ? local_rank * origin_bytes_ : 0;
  }
  [[nodiscard]] SHUTTLE_HD std::int64_t slot(int token, int lane) const {
    return (std::int64_t{token} * lanes_ + lane) * slot_bytes_;
  }
  /// With masks.
  [[nodiscard]] SHUTTLE_HD std::int64_t in_source_region(int source, int token, int k,
                                                         int expert) const {
    return source * source_region_bytes_ + slot(token, by_expert_ ? expert : k);
  }
  [[nodiscard]] SHUTTLE_HD int slot_bytes() const { return slot_bytes_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

 private:
  int lanes_ = 0;
  bool by_expert_ = false;
  int slot_bytes_ = 0;
  std::int64_t origin_bytes_ = 0;
  std::int64_t source_region_bytes_ = 0;
  std::int64_t bytes_ = 0;
};

}  // namespace shuttle::protocol::low_latency
