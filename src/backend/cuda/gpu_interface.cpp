#include "backend/cuda/gpu_interface.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <map>
#include <mutex>

#include "common/failure.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): cmake/AcrossNodes.cmake defines it.
extern "C" const void* const shuttle_kernels_for_proxy;

namespace shuttle::cuda_backend {
namespace {

using transport::Device;
using transport::device_attribute;
using transport::require;

bool nics_can_register(const Device& device) {
  return device_attribute(device.ordinal(),
                          CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0;
}

bool needs_flush(const Device& device) {
  return device.attribute(cudaDevAttrGPUDirectRDMAWritesOrdering) <
             cudaGPUDirectRDMAWritesOrderingAllDevices &&
         (device.attribute(cudaDevAttrGPUDirectRDMAFlushWritesOptions) &
          cudaFlushGPUDirectRDMAWritesOptionHost) != 0;
}

}  // namespace

GpuInterface::GpuInterface(const Device& device, cudaStream_t stream)
    : device_(device),
      pinned_(device),
      registrable_(device, stream, nics_can_register(device)),
      flushes_(needs_flush(device)) {}

std::string GpuInterface::pci_address() const {
  std::array<char, 32> text{};
  require(cudaDeviceGetPCIBusId(text.data(), text.size(), ordinal()), "query the GPU");
  std::string address = text.data();
  std::ranges::transform(address, address.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  return address;
}

transport::FileDescriptor GpuInterface::dma_buf(const transport::Region& region) const {
  if (device_attribute(ordinal(), CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0) return {};
  const Device::Scope scope(device_);
  int fd = -1;
  const CUresult status = transport::driver().cuMemGetHandleForAddressRange(
      &fd, std::bit_cast<CUdeviceptr>(region.data()), region.bytes,
      CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
  return transport::FileDescriptor(status == CUDA_SUCCESS ? fd : -1);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver.
void GpuInterface::publish_nic_writes() const noexcept {
  if (!flushes_) return;
  const Device::Cleanup outside_any_capture(device_);
  // It fails only if the context is lost, which the next call reports.
  transport::driver().cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                                 CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES);
}

void GpuInterface::expect_nic_writes_in_order() const {
  if (device_.attribute(cudaDevAttrGPUDirectRDMAWritesOrdering) >=
      cudaGPUDirectRDMAWritesOrderingOwner)
    return;
  throw Failure(
      "eager delivery needs kernels to see a NIC's writes in order, and this GPU does not promise "
      "that",
      "turn it off (SHUTTLE_EAGER=0)");
}

/// A library serves every device. It is never unloaded, as ports and captured graphs point into
/// it. Linking leaves no PTX, so unlike the kernels for one node these do not run on later GPUs.
void GpuInterface::load_kernels(const void* image) {
  static std::mutex mutex;
  static std::map<const void*, cudaLibrary_t> loaded;
  if (image == nullptr) image = shuttle_kernels_for_proxy;
  const Device::Scope scope(device_);
  const std::scoped_lock lock(mutex);
  if (!loaded.contains(image)) {
    require(cudaLibraryLoadData(&kernels_, image, nullptr, nullptr, 0, nullptr, nullptr, 0),
            "load the kernels for several nodes", kBuildForGpu);
    loaded[image] = kernels_;
  }
  kernels_ = loaded[image];
}

CUfunction GpuInterface::kernel(const char* name) {
  const Device::Scope scope(device_);
  const std::string action = concat("load the kernel ", name);
  cudaKernel_t entry = nullptr;
  require(cudaLibraryGetKernel(&entry, kernels_, name), action.c_str(), kBuildForGpu);
  cudaFuncAttributes attributes{};  // Asking for them loads its code.
  require(cudaFuncGetAttributes(&attributes, entry), action.c_str(), kBuildForGpu);
  // A launch that outgrows the context's stacks would wait for running kernels, to enlarge them.
  std::size_t stack_bytes = 0;
  require(cudaDeviceGetLimit(&stack_bytes, cudaLimitStackSize), action.c_str());
  if (attributes.localSizeBytes > stack_bytes) {
    require(cudaDeviceSetLimit(cudaLimitStackSize, attributes.localSizeBytes), action.c_str(),
            "free some of the GPU's memory");
  }
  CUfunction function = nullptr;
  require(transport::driver().cuKernelGetFunction(&function, entry), action.c_str(), kBuildForGpu);
  return function;
}

}  // namespace shuttle::cuda_backend
