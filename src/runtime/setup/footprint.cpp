#include "runtime/setup/footprint.hpp"

#include <algorithm>

#include "protocol/low_latency/staging.hpp"

namespace shuttle::runtime {
namespace {

using protocol::low_latency::kSlotAlignment;

// This much in flight each way covers the slots that 24 SMs are filling, and 250 us at 400 Gb/s.
constexpr std::size_t kMostRingBytes = std::size_t{16} << 20U;

}  // namespace

std::int64_t room_for_counts(const protocol::Geometry& geometry) {
  if (!geometry.spans_nodes()) return 0;
  // A list may also grow by its alignment.
  const int each =
      protocol::low_latency::DispatchArea::counts_bytes({protocol::kMaxExperts, geometry.ranks}) +
      protocol::kVectorBytes;
  return protocol::round_up(geometry.ranks * each, kSlotAlignment);
}

Footprint::Footprint(const protocol::Geometry& geometry, std::size_t window_bytes,
                     std::size_t staging_bytes)
    : segment_bytes(sizeof(protocol::Control) + window_bytes),
      area_bytes(static_cast<std::int64_t>(staging_bytes / protocol::kAreas / kSlotAlignment *
                                           kSlotAlignment)) {
  if (!geometry.spans_nodes()) {
    segment_bytes += staging_bytes;
    return;
  }
  if (area_bytes > 0) area_bytes += room_for_counts(geometry);
  dock = {geometry, static_cast<std::int64_t>(std::min(window_bytes / 4, kMostRingBytes)),
          area_bytes};
}

}  // namespace shuttle::runtime
