// A rank's GPU, as the network needs it.
#pragma once

#include <string>

#include "memory/cuda_driver.hpp"
#include "memory/cuda_memory.hpp"
#include "memory/gpu_interface.hpp"
#include "memory/pinned_memory.hpp"

namespace shuttle::cuda_backend {

inline constexpr const char* kBuildForGpu = "build Shuttle for this GPU (CMAKE_CUDA_ARCHITECTURES)";

class GpuInterface final : public transport::GpuInterface {
 public:
  /// `stream` serves to clear new memory, so it need only last until start-up ends.
  GpuInterface(const transport::Device& device, cudaStream_t stream);

  [[nodiscard]] int ordinal() const override { return device_.ordinal(); }
  [[nodiscard]] std::string pci_address() const override;

  transport::MemorySystem& pinned_memory() override { return pinned_; }
  transport::MemorySystem& registrable_memory() override { return registrable_; }
  [[nodiscard]] transport::FileDescriptor dma_buf(const transport::Region& region) const override;
  void publish_nic_writes() const noexcept override;
  void expect_nic_writes_in_order() const override;

  /// Loads a port's image of the kernels for several nodes or, given null, the one for a proxy.
  void load_kernels(const void* image);
  [[nodiscard]] void* kernels() const override { return kernels_; }
  /// One of those kernels, by its `extern "C"` name, and loaded on the device.
  CUfunction kernel(const char* name);

 private:
  transport::Device device_;
  transport::PinnedMemory pinned_;
  transport::CudaMemory registrable_;
  bool flushes_;  // Whether a NIC's writes need the host's help to become visible.
  cudaLibrary_t kernels_ = nullptr;
};

}  // namespace shuttle::cuda_backend
