// A rank's libfabric objects: one endpoint, its completion queue and peers, and the registered
// RDMA buffer.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <array>
#include <cstdint>

#include "memory/gpu_interface.hpp"
#include "memory/memory.hpp"
#include "net/libfabric/library.hpp"

namespace shuttle::transport::libfabric {

/// What a peer needs to write to a rank's RDMA buffer.
struct Contact {
  std::array<std::byte, 256> name;
  std::uint64_t key;
  std::uint64_t start;  // Its first byte, as the provider addresses it.

  /// Some providers read the name as text.
  [[nodiscard]] bool valid() const { return name.back() == std::byte{0}; }
};

class Endpoint {
 public:
  struct Plan {
    Region rdma_buffer;
    const GpuInterface* gpu;  // Null if the RDMA buffer is in host memory.
    std::size_t peers;
    std::size_t completions;  // That may be waiting to be read.
  };

  Endpoint(const Library& library, fi_info& info, const Plan& plan);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  /// Writes that are under way are dropped.
  ~Endpoint();

  [[nodiscard]] const Contact& contact() const { return contact_; }
  [[nodiscard]] bool uses_dma_buf() const { return static_cast<bool>(dma_buf_); }
  /// Opens no connection; the first write does.
  [[nodiscard]] fi_addr_t add_peer(const Contact& contact);

  [[nodiscard]] fid_ep* get() const { return endpoint_.get(); }
  [[nodiscard]] fid_cq* completions() const { return completions_.get(); }
  [[nodiscard]] void* rdma_buffer_descriptor() const { return fi_mr_desc(registration_.get()); }

 private:
  void open(fi_info& info, const Plan& plan);
  void restrict_to_nic(const fi_info& info, const Plan& plan);
  void register_rdma_buffer(const fi_info& info, const Plan& plan);
  void register_gpu_memory(Extended<fi_mr_attr> request, const Plan& plan);
  int try_to_register(const Extended<fi_mr_attr>& request, std::uint64_t flags);

  Library library_;
  Contact contact_{};
  bool registration_is_bound_;

  // Each is closed before those that it uses.
  FileDescriptor dma_buf_;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Owned<fid_cq> completions_;
  Owned<fid_av> peers_;
  Owned<fid_mr> registration_;
  Owned<fid_ep> endpoint_;
};

}  // namespace shuttle::transport::libfabric
