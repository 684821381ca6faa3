// The CUDA driver, found at run time: Shuttle must load on a machine that has none.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "memory/memory.hpp"

namespace shuttle::transport {

#define SHUTTLE_DRIVER_FUNCTIONS(X) \
  X(cuGetErrorString)               \
  X(cuCtxGetCurrent)                \
  X(cuCtxPushCurrent)               \
  X(cuCtxPopCurrent)                \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDeviceGetUuid)                \
  X(cuEventQuery)                   \
  X(cuEventRecord)                  \
  X(cuFlushGPUDirectRDMAWrites)     \
  X(cuFuncSetAttribute)             \
  X(cuKernelGetFunction)            \
  X(cuLaunchKernelEx)               \
  X(cuLibraryGetGlobal)             \
  X(cuMemGetHandleForAddressRange)  \
  X(cuMemGetAllocationGranularity)  \
  X(cuMemCreate)                    \
  X(cuMemRelease)                   \
  X(cuMemExportToShareableHandle)   \
  X(cuMemImportFromShareableHandle) \
  X(cuMemAddressReserve)            \
  X(cuMemAddressFree)               \
  X(cuMemMap)                       \
  X(cuMemUnmap)                     \
  X(cuMemSetAccess)                 \
  X(cuStreamIsCapturing)            \
  X(cuStreamQuery)                  \
  X(cuStreamWaitEvent)

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name being declared.
#define SHUTTLE_DECLARE(name) decltype(&::name) name;
  SHUTTLE_DRIVER_FUNCTIONS(SHUTTLE_DECLARE)
#undef SHUTTLE_DECLARE
};

/// Throws a Failure if there is no driver.
const Driver& driver();

inline constexpr const char* kCheckDevice =
    "check the GPU with nvidia-smi, and look for an earlier CUDA error in this process";

/// Throws a Failure, "cannot <action>: <CUDA's words>; <remedy>", unless the call succeeded.
void require(cudaError_t status, const char* action, const char* remedy = kCheckDevice);
void require(CUresult status, const char* action, const char* remedy = kCheckDevice);

/// For the attributes that the runtime has no name for.
int device_attribute(int ordinal, CUdevice_attribute which);

/// The device that was current when it was made.
class Device {
 public:
  Device();

  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] int attribute(cudaDeviceAttr which) const;
  [[nodiscard]] DeviceId id() const;

  /// Makes the device current for a scope. cudaSetDevice would not do: on a fresh thread, going
  /// back to the "previous" device would create a context on device 0.
  class Scope {
   public:
    explicit Scope(const Device& device);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const Driver* driver_;
    bool pushed_ = false;
  };

  /// The same, for releasing things. A destructor can run while its thread captures a graph, and
  /// the calls that it makes must not count against that capture.
  class Cleanup {
   public:
    explicit Cleanup(const Device& device) : scope_(device) {
      cudaThreadExchangeStreamCaptureMode(&mode_);
    }
    ~Cleanup() { cudaThreadExchangeStreamCaptureMode(&mode_); }
    Cleanup(const Cleanup&) = delete;
    Cleanup& operator=(const Cleanup&) = delete;

   private:
    Scope scope_;
    cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  };

 private:
  int ordinal_ = 0;
  CUcontext context_ = nullptr;
  const Driver* driver_;
};

}  // namespace shuttle::transport
