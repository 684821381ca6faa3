// The commands that `proxy_rate` issues, from a kernel or from a thread.
#pragma once

#include <cstdint>

#include "protocol/sync/net_put.hpp"

namespace shuttle::benchmark {

inline constexpr int kPeers = 8;
inline constexpr int kTokenBytes = 7168;

/// No two are alike, and the gaps between them keep the proxy from joining any.
SHUTTLE_HD protocol::Put put_of(int token, int peer_index) {
  const std::int64_t offset = std::int64_t{token} * 2 * kTokenBytes;
  return {1 + peer_index, kTokenBytes, offset, offset + kTokenBytes * peer_index,
          protocol::SignalOp::of(1)};
}

/// A warp sends each of its tokens to every peer, as a low-latency dispatch does.
template <protocol::Block B, protocol::Variant V>
SHUTTLE_HD void issue(const B& block, const protocol::Context<V>& context, int tokens) {
  for (int token = protocol::warp_index(block); token < tokens;
       token += protocol::warp_count(block)) {
    const auto put_at = [token](int peer_index) { return put_of(token, peer_index); };
    if (!protocol::put_each(block.warp(), context, kPeers, put_at)) return;
  }
}

/// These two exist only in a build with CUDA. Each returns when the GPU has finished.
void clear_on_gpu(protocol::ControlBlock* control);
void issue_on_gpu(const protocol::GroupContext& context, int tokens, int blocks);

}  // namespace shuttle::benchmark
