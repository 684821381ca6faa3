#include "equipment.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "backend/cuda/executor.hpp"
#include "net/ports.hpp"

#ifdef SHUTTLE_CUDA
#include "memory/cuda_driver.hpp"
#endif
#ifdef SHUTTLE_HAS_LIBFABRIC
#include "net/libfabric/catalogue.hpp"
#endif
#ifdef SHUTTLE_NVSHMEM
#include "net/nvshmem/library.hpp"
#endif

namespace shuttle::binding {
namespace {

/// What stands in for a port that was not built says so, and what to do, when it is opened.
[[maybe_unused, noreturn]] void open_absent(decltype(&transport::open_libfabric) open) {
  const transport::AllGather alone = [](auto mine, auto all) {
    std::ranges::copy(mine, all.begin());
  };
  open(transport::Bootstrap(0, 1, alone), {});
  throw std::logic_error("a port that was not built has opened");
}

#ifdef SHUTTLE_CUDA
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
#endif

}  // namespace

std::vector<Gpu> find_gpus() {
  std::vector<Gpu> gpus;
#ifdef SHUTTLE_CUDA
  int count = 0;
  transport::require(cudaGetDeviceCount(&count), "find a GPU",
                     concat("if the host has one, install NVIDIA's driver for CUDA ",
                            CUDART_VERSION / 1000, ", and check CUDA_VISIBLE_DEVICES")
                         .c_str());
  gpus.reserve(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) gpus.push_back(describe_gpu(ordinal, count));
#else
  cuda_backend::make_executor(nullptr, /*force_vectors=*/false);  // Its stand-in throws.
#endif
  return gpus;
}

Libfabric find_libfabric([[maybe_unused]] bool for_gpus) {
#ifdef SHUTTLE_HAS_LIBFABRIC
  const auto library = transport::libfabric::Library::load();
  const transport::libfabric::Catalogue catalogue(library,
                                                  {.gpu_memory = for_gpus, .ordered = false});
  return {{FI_MAJOR(library.version), FI_MINOR(library.version)}, catalogue.offers()};
#else
  open_absent(transport::open_libfabric);
#endif
}

std::string find_nvshmem() {
#ifdef SHUTTLE_NVSHMEM
  return transport::nvshmem::library().version;
#else
  open_absent(transport::open_nvshmem);
#endif
}

}  // namespace shuttle::binding
