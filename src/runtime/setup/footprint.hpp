// The memory that a rank's communicator takes, beside its heap.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/state/context.hpp"

namespace shuttle::runtime {

/// A caller sizes the staging without regard to the network. So across nodes each staging buffer
/// gets this much more, for the counts that lead its lists.
std::int64_t room_for_counts(const protocol::RankTopology& topology);

struct Footprint {
  Footprint(const protocol::RankTopology& topology, std::size_t window_bytes,
            std::size_t staging_bytes);

  std::size_t segment_bytes;  // The control block, the window and, on one node, the staging.
  std::int64_t staging_buffer_bytes;  // Of each one.
  protocol::RdmaLayout rdma_layout;   // Empty on one node.
};

}  // namespace shuttle::runtime
