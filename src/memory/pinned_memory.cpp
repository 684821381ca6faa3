#include "memory/pinned_memory.hpp"

#include "common/failure.hpp"
#include "common/process.hpp"

namespace shuttle::transport {

Region PinnedMemory::create(std::size_t bytes, std::size_t cleared, Sharing sharing, Grant& grant) {
  return pin(host_.create(bytes, cleared, sharing, grant));
}

Region PinnedMemory::attach(const Grant& grant, std::size_t bytes, Sharing sharing) {
  return pin(host_.attach(grant, bytes, sharing));
}

/// A portable registration already holds on every device, but each chooses its own address.
void PinnedMemory::borrow(const Region& region) {
  const Device::Scope scope(device_);
  void* on_device = nullptr;
  require(cudaHostGetDevicePointer(&on_device, region.data(), 0), "map host memory on the GPU");
  if (on_device != region.data()) {
    throw Failure("the GPU cannot reach pinned host memory at the host's addresses",
                  "use NVIDIA's native Linux driver, or one node of GPUs that have peer access");
  }
}

Region PinnedMemory::pin(const Region& region) {
  const Device::Scope scope(device_);
  require(cudaHostRegister(region.data(), region.bytes,
                           cudaHostRegisterMapped | cudaHostRegisterPortable),
          concat("pin ", region.bytes, " bytes of host memory").c_str(),
          "free some of the host's memory, or ask for less staging");
  // The deleter holds the mapping, which thus ends after the registration.
  const auto unpin = [device = device_, mapping = region.memory,
                      maker = Process()](std::byte* start) mutable {
    if (!maker.is_current()) return;  // A forked child has neither a context nor the mapping.
    const Device::Cleanup cleanup(device);
    cudaHostUnregister(start);
    mapping.reset();
  };
  Region pinned{{region.data(), unpin}, region.bytes};
  borrow(pinned);
  return pinned;
}

}  // namespace shuttle::transport
