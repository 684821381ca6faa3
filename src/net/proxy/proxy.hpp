// The host thread between the stages and a carrier. It takes their commands, joins those that
// continue each other, hands them over in batches, and raises the signals of the puts that land.
//
// It makes no CUDA call that could wait for a kernel: the kernels may be waiting for it.
#pragma once

#include <memory>

#include "memory/peer_mapping.hpp"
#include "net/port.hpp"
#include "net/proxy/carrier.hpp"

namespace shuttle::transport {

/// The last two signals are the proxies' own.
inline constexpr int kMaxSignals = protocol::SignalOp::kSignals - 2;

/// The host memory that a port with a proxy needs beside its RDMA buffer. It starts as zeros.
class ProxyMemory {
 public:
  static std::size_t bytes(int signals) {
    return sizeof(protocol::ProxyFifo) + signals * sizeof(protocol::Signal);
  }

  explicit ProxyMemory(const Region& region) : start_(region.data()) {}

  [[nodiscard]] protocol::ProxyFifo& fifo() const {
    return *reinterpret_cast<protocol::ProxyFifo*>(start_);
  }
  [[nodiscard]] protocol::Signal* signals() const {
    return reinterpret_cast<protocol::Signal*>(&fifo() + 1);
  }

 private:
  std::byte* start_;
};

/// Collective. Gives each rank `bytes` of zeros in host memory, which the kernels of the `together`
/// consecutive ranks around it can reach.
PeerMapping share_host_memory(const Bootstrap& bootstrap, const PortRequest& request,
                              std::size_t bytes, int together);

struct ProxyParts {
  std::unique_ptr<Carrier> carrier;  // It is destroyed before the memory is.
  PeerMapping rdma_buffers;
  PeerMapping proxy_memory;
  bool rdma_buffers_on_gpu;
  std::string description;
  std::string remedy;  // For a peer that cannot be reached.
};

/// Collective. Starts the proxy, and checks that each of the request's peers can be reached.
Port open_proxied(const Bootstrap& bootstrap, const PortRequest& request, ProxyParts parts);

}  // namespace shuttle::transport
