#pragma once

#include "memory/cuda_driver.hpp"
#include "memory/memory.hpp"

namespace shuttle::transport {

/// GPU memory by CUDA's virtual memory calls. Their handles name memory and not a device, so a
/// process need not see its peers' GPUs.
class CudaMemory final : public MemorySystem {
 public:
  /// `stream` serves to clear new memory. `for_nics` needs a GPU with GPUDirect RDMA.
  CudaMemory(const Device& device, cudaStream_t stream, bool for_nics = false)
      : device_(device), stream_(stream), for_nics_(for_nics) {}

  [[nodiscard]] DeviceId device() const override { return device_.id(); }
  [[nodiscard]] bool has_fabric() const override;
  Region create(std::size_t bytes, std::size_t cleared, Sharing sharing, Grant& grant) override;
  Region attach(const Grant& grant, std::size_t bytes, Sharing sharing) override;
  void borrow(const Region& region) override;

 private:
  [[nodiscard]] Region map(CUmemGenericAllocationHandle handle, std::size_t bytes);

  Device device_;
  cudaStream_t stream_;
  bool for_nics_;
};

}  // namespace shuttle::transport
