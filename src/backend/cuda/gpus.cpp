#include "backend/cuda/gpus.hpp"

#include <array>
#include <utility>

#include "common/failure.hpp"
#include "memory/cuda_driver.hpp"
#include "memory/cuda_memory.hpp"

namespace shuttle::cuda_backend {
namespace {

Gpu describe_gpu(int ordinal, int count) {
  using transport::device_attribute;
  using transport::require;
  constexpr const char* kAction = "query the GPU";
  cudaDeviceProp properties{};
  require(cudaGetDeviceProperties(&properties, ordinal), kAction);
  std::array<char, 32> address{};
  require(cudaDeviceGetPCIBusId(address.data(), address.size(), ordinal), kAction);
  Gpu gpu{.name = properties.name,
          .pci_address = address.data(),
          .architecture = 10 * properties.major + properties.minor,
          .sms = properties.multiProcessorCount,
          .bytes = properties.totalGlobalMem,
          .rdma = device_attribute(
                      ordinal, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0,
          .dma_buf = device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
          .unreachable = {}};
  for (int peer = 0; peer < count; ++peer) {
    if (peer == ordinal) continue;
    int reaches = 0;
    require(cudaDeviceCanAccessPeer(&reaches, ordinal, peer), kAction);
    if (reaches == 0) gpu.unreachable.push_back(peer);
  }
  return gpu;
}

}  // namespace

std::vector<Gpu> find_gpus() {
  int count = 0;
  transport::require(cudaGetDeviceCount(&count), "find a GPU",
                     concat("if the host has one, install NVIDIA's driver for CUDA ",
                            CUDART_VERSION / 1000, ", and check CUDA_VISIBLE_DEVICES")
                         .c_str());
  std::vector<Gpu> gpus(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) gpus[ordinal] = describe_gpu(ordinal, count);
  return gpus;
}

std::optional<transport::Clique> usable_clique() {
  int ordinal = 0;
  std::array<char, 32> address{};
  transport::require(cudaGetDevice(&ordinal), "find a GPU");
  transport::require(cudaDeviceGetPCIBusId(address.data(), address.size(), ordinal),
                     "query the GPU");
  const auto clique = transport::find_clique(address.data());
  if (clique && transport::CudaMemory(transport::Device(), nullptr).has_fabric()) return clique;
  return std::nullopt;
}

std::shared_ptr<void> released_when_idle(std::shared_ptr<void> memory) {
  void* const data = memory.get();
  return {data, [memory = std::move(memory), device = transport::Device()](void* /*data*/) {
            const transport::Device::Cleanup cleanup(device);
            // A failure of that work is for its owner to find.
            if (cudaDeviceSynchronize() != cudaSuccess) cudaGetLastError();
          }};
}

}  // namespace shuttle::cuda_backend
