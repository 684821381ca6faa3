#include "runtime/setup/footprint.hpp"

#include <algorithm>

#include "protocol/low_latency/staging.hpp"

namespace shuttle::runtime {
namespace {

using protocol::low_latency::kSlotAlignment;

// This much in flight each way covers the slots that 24 SMs are filling, and 250 us at 400 Gb/s.
constexpr std::size_t kMaxRingBytes = std::size_t{16} << 20U;

}  // namespace

std::int64_t room_for_counts(const protocol::RankTopology& topology) {
  if (!topology.spans_nodes()) return 0;
  // A list may also grow by its alignment.
  const int each = protocol::low_latency::DispatchStaging::counts_bytes(
                       {protocol::kMaxExperts, topology.ranks}) +
                   protocol::kVectorBytes;
  return protocol::round_up(topology.ranks * each, kSlotAlignment);
}

Footprint::Footprint(const protocol::RankTopology& topology, std::size_t window_bytes,
                     std::size_t staging_bytes)
    : segment_bytes(sizeof(protocol::ControlBlock) + window_bytes),
      staging_buffer_bytes(static_cast<std::int64_t>(staging_bytes / protocol::kStagingBuffers /
                                                     kSlotAlignment * kSlotAlignment)) {
  if (!topology.spans_nodes()) {
    segment_bytes += staging_bytes;
    return;
  }
  if (staging_buffer_bytes > 0) staging_buffer_bytes += room_for_counts(topology);
  rdma_layout = {topology, static_cast<std::int64_t>(std::min(window_bytes / 4, kMaxRingBytes)),
                 staging_buffer_bytes};
}

}  // namespace shuttle::runtime
