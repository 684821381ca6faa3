#pragma once

#include "memory/cuda_driver.hpp"
#include "memory/host_memory.hpp"

namespace shuttle::transport {

/// Shared host memory that kernels reach at the host's own addresses. The end of a mapping may wait
/// for running kernels.
class PinnedMemory final : public MemorySystem {
 public:
  explicit PinnedMemory(const Device& device) : device_(device) {}

  [[nodiscard]] DeviceId device() const override { return device_.id(); }
  [[nodiscard]] bool has_fabric() const override { return false; }
  Region create(std::size_t bytes, std::size_t cleared, Sharing sharing, Grant& grant) override;
  Region attach(const Grant& grant, std::size_t bytes, Sharing sharing) override;
  void borrow(const Region& region) override;

 private:
  [[nodiscard]] Region pin(const Region& region);

  Device device_;
  HostMemory host_;
};

}  // namespace shuttle::transport
