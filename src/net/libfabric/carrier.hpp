// A put is one RMA write. Its signal operation is the completion data, which the target reads once
// the write's bytes have landed.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "net/libfabric/endpoint.hpp"
#include "net/proxy/carrier.hpp"

namespace shuttle::transport::libfabric {

class RmaCarrier final : public Carrier {
 public:
  /// Providers differ on writes of no bytes, so a signal alone carries a few from one half of a
  /// *sink*, which follows the RDMA buffer, to the other.
  static constexpr std::size_t kSinkBytes = 32;

  struct Plan {
    Region rdma_buffer;  // With its sink.
    std::size_t sink;
    const GpuInterface* gpu;  // Null if the RDMA buffer is in host memory.
    std::vector<int> peers;
  };

  RmaCarrier(const Library& library, fi_info& info, const Plan& plan);

  [[nodiscard]] const Endpoint& endpoint() const { return endpoint_; }
  /// Takes every rank's contact, and keeps only the peers'.
  void meet(std::span<const Contact> contacts);

  [[nodiscard]] bool needs_disconnects() const override { return true; }
  bool start(const protocol::Put& put, std::uint64_t id, bool more) override;
  void progress(Events& events) override;
  [[nodiscard]] bool orders_signals() const override { return ordered_; }

 private:
  struct Peer {
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    std::uint64_t key = 0;
    std::uint64_t start = 0;
    std::size_t room = 0;  // For more writes under way.
  };
  /// A write that is under way.
  struct Request {
    fi_context2 scratch;  // The provider's.
    int peer;
    std::optional<std::uint64_t> id;  // None if it only ends a batch.
  };

  bool post(protocol::Put put, std::optional<std::uint64_t> id, bool more);
  void end_batch();
  void post_receives();
  /// Returns whether the queue held anything.
  bool read_completions(Events& events);
  void complete(const fi_cq_data_entry& entry, Events& events);
  bool read_error();
  /// Takes back what an operation held. The request, if it was one of this rank's writes.
  const Request* release(void* context);

  Library library_;
  Plan plan_;
  std::size_t window_;  // Writes that may be under way to one peer.
  bool batches_;
  bool ordered_;

  std::vector<Peer> peers_;  // By rank.
  std::vector<Request> requests_;
  std::vector<Request*> free_requests_;
  std::vector<fi_context2> receives_;
  std::vector<fi_context2*> spent_receives_;
  std::vector<Loss> losses_;
  int batched_ = 0;     // Writes that the provider may be holding back,
  int batch_peer_ = 0;  // and the last one's peer.
  bool broken_ = false;
  bool refused_ = false;  // Whether the provider has refused a write since the last progress.

  Endpoint endpoint_;  // Last, so that it is closed before the requests go.
};

}  // namespace shuttle::transport::libfabric
