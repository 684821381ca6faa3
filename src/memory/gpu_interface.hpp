// What a port needs to know of a rank's GPU.
#pragma once

#include <string>

#include "memory/memory.hpp"

namespace shuttle::transport {

class GpuInterface {
 public:
  virtual ~GpuInterface() = default;

  [[nodiscard]] virtual int ordinal() const = 0;
  /// As in sysfs, such as "0000:18:00.0".
  [[nodiscard]] virtual std::string pci_address() const = 0;

  /// Host memory that kernels reach at the host's own addresses.
  virtual MemorySystem& pinned_memory() = 0;
  /// GPU memory that a NIC can register, if the GPU has GPUDirect RDMA.
  virtual MemorySystem& registrable_memory() = 0;
  /// A region of that memory as a dma-buf; none if the driver cannot make one.
  [[nodiscard]] virtual FileDescriptor dma_buf(const Region& region) const = 0;
  /// Makes what a NIC has written to the GPU visible to kernels, on this GPU and on the node's
  /// others. Any thread may call it.
  virtual void publish_nic_writes() const noexcept = 0;

  /// Throws a Failure unless this GPU's kernels see them in order without that, as eager delivery
  /// needs.
  virtual void expect_nic_writes_in_order() const = 0;

  /// The port's image of the kernels, as a CUlibrary. It is loaded just before the port opens.
  [[nodiscard]] virtual void* kernels() const = 0;
};

}  // namespace shuttle::transport
