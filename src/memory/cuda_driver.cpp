#include "memory/cuda_driver.hpp"

#include <bit>

#include "common/failure.hpp"

namespace shuttle::transport {
namespace {

constexpr const char* kNeedsGpu = "install NVIDIA's driver, or set SHUTTLE_BACKEND=cpu";

template <typename Function>
void look_up(const char* name, Function& function) {
  constexpr unsigned kSignaturesOf = 12000;  // The CUDA release whose declarations are expected.
  void* address = nullptr;
  require(cudaGetDriverEntryPointByVersion(name, &address, kSignaturesOf, cudaEnableDefault),
          "load the CUDA driver", kNeedsGpu);
  if (address == nullptr) throw Failure(concat("the CUDA driver lacks ", name), "update it");
  function = reinterpret_cast<Function>(address);
}

Driver load() {
  Driver loaded{};
#define SHUTTLE_LOOK_UP(name) look_up(#name, loaded.name);
  SHUTTLE_DRIVER_FUNCTIONS(SHUTTLE_LOOK_UP)
#undef SHUTTLE_LOOK_UP
  return loaded;
}

CUdevice handle_of(int ordinal) {
  CUdevice handle = 0;
  require(driver().cuDeviceGet(&handle, ordinal), "find the GPU");
  return handle;
}

}  // namespace

const Driver& driver() {
  static const Driver kLoaded = load();
  return kLoaded;
}

void require(cudaError_t status, const char* action, const char* remedy) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so the caller's next CUDA check must not find it again.
  throw Failure(concat("cannot ", action, ": ", cudaGetErrorString(status)), remedy);
}

void require(CUresult status, const char* action, const char* remedy) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().cuGetErrorString(status, &text);
  throw Failure(concat("cannot ", action, ": ", text == nullptr ? "unknown error" : text), remedy);
}

int device_attribute(int ordinal, CUdevice_attribute which) {
  int value = 0;
  require(driver().cuDeviceGetAttribute(&value, which, handle_of(ordinal)), "query the GPU");
  return value;
}

Device::Device() : driver_(&driver()) {
  require(cudaGetDevice(&ordinal_), "find a GPU", kNeedsGpu);
  require(cudaSetDevice(ordinal_), "open the GPU");
  require(driver_->cuCtxGetCurrent(&context_), "find the GPU's context");
}

int Device::attribute(cudaDeviceAttr which) const {
  int value = 0;
  require(cudaDeviceGetAttribute(&value, which, ordinal_), "query the GPU");
  return value;
}

DeviceId Device::id() const {
  CUuuid uuid{};
  require(driver_->cuDeviceGetUuid(&uuid, handle_of(ordinal_)), "read the GPU's UUID");
  return std::bit_cast<DeviceId>(uuid);
}

Device::Scope::Scope(const Device& device) : driver_(device.driver_) {
  CUcontext current = nullptr;  // It usually is the device's, and asking costs less than pushing.
  if (driver_->cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == device.context_) return;
  pushed_ = driver_->cuCtxPushCurrent(device.context_) == CUDA_SUCCESS;
}

Device::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) driver_->cuCtxPopCurrent(&popped);
}

}  // namespace shuttle::transport
