// The yardstick for a port: large RMA writes, straight through libfabric.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_endpoint.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "support.hpp"

namespace shuttle::benchmark {

/// Its constructor and `write` are collective.
class PlainWriter {
 public:
  static constexpr std::size_t kWriteBytes = std::size_t{1} << 20U;
  static constexpr int kInFlight = 8;  // To each peer.

  /// Each of `peers` must have this rank among its own.
  PlainWriter(RankThreads& group, int rank, const std::vector<int>& peers);

  [[nodiscard]] std::string provider() const { return info_->fabric_attr->prov_name; }

  /// Writes to each peer `count` times. Returns when all writes, to and from this rank, have
  /// landed.
  void write(int count);
  /// Throws unless the buffers hold what the peers wrote.
  void verify(int count) const;

 private:
  struct Closer {
    void operator()(fi_info* info) const { fi_freeinfo(info); }
    void operator()(auto* object) const { fi_close(&object->fid); }
  };
  template <typename T>
  using Owned = std::unique_ptr<T, Closer>;

  struct Peer {
    int rank;
    fi_addr_t address;
    std::uint64_t buffer;  // This rank's on the peer.
    std::uint64_t key;
    int started = 0;
    int completed = 0;
  };

  void open();
  bool start(Peer& peer, bool last);
  void poll();
  /// Where the writes of a rank land, or for this rank, where they come from.
  [[nodiscard]] static std::size_t offset(int rank) { return kWriteBytes * kInFlight * rank; }

  int rank_;
  std::vector<std::uint8_t> buffers_;
  std::vector<Peer> peers_;
  std::size_t awaited_ = 0;  // Last writes of peers, which may come before this rank has begun.
  std::size_t arrived_ = 0;
  Owned<fi_info> info_;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Owned<fid_av> addresses_;
  Owned<fid_cq> completions_;
  Owned<fid_mr> region_;
  Owned<fid_ep> endpoint_;
};

}  // namespace shuttle::benchmark
