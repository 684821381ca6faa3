#include "memory/cuda_memory.hpp"

#include <bit>

#include "common/failure.hpp"
#include "common/process.hpp"

namespace shuttle::transport {
namespace {

static_assert(sizeof(CUmemFabricHandle) == sizeof(FabricHandle));

/// Drivers refuse a peer's memory with many different codes, so only a lack of memory is told
/// apart.
void require_reach(CUresult status, const char* action) {
  try {
    require(status, action,
            "check that the GPUs have peer access (nvidia-smi topo -p2p r), that no container or "
            "cgroup hides one from another's process and, across hosts, IMEX (nvidia-imex-ctl -N)");
  } catch (const Failure& failure) {
    if (status == CUDA_ERROR_OUT_OF_MEMORY) throw;
    throw Unreachable(failure);
  }
}

CUmemAllocationHandleType handle_type(Sharing sharing) {
  return sharing == Sharing::kFabric ? CU_MEM_HANDLE_TYPE_FABRIC
                                     : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
}

CUmemLocation location(const Device& device) {
  CUmemLocation where{};
  where.type = CU_MEM_LOCATION_TYPE_DEVICE;
  where.id = device.ordinal();
  return where;
}

/// A reference to physical memory. A mapping holds its own, so this one can go once that is made.
class Allocation {
 public:
  Allocation(const Device& device, std::size_t bytes, Sharing sharing, bool for_nics = false) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = handle_type(sharing);
    properties.location = location(device);
    properties.allocFlags.gpuDirectRDMACapable = for_nics ? 1 : 0;
    std::size_t grain = 0;
    require(driver().cuMemGetAllocationGranularity(&grain, &properties,
                                                   CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
            "query the GPU's page size");
    bytes_ = (bytes + grain - 1) / grain * grain;
    require(driver().cuMemCreate(&handle_, bytes_, &properties, 0),
            concat("allocate ", bytes_, " bytes on the GPU").c_str(),
            "free some of its memory, or ask for a smaller heap, or less staging");
  }

  Allocation(const Grant& grant, Sharing sharing) {
    FabricHandle fabric = grant.fabric;
    // The call takes a descriptor by value and a fabric handle by address, in the same argument.
    void* shared = sharing == Sharing::kFabric
                       ? static_cast<void*>(fabric.data())
                       : std::bit_cast<void*>(std::intptr_t{grant.descriptor.get()});
    require_reach(driver().cuMemImportFromShareableHandle(&handle_, shared, handle_type(sharing)),
                  "import its memory");
  }

  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { driver_.cuMemRelease(handle_); }

  [[nodiscard]] CUmemGenericAllocationHandle handle() const { return handle_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  [[nodiscard]] Grant grant(Sharing sharing) const {
    Grant grant;
    int fd = -1;
    void* shared = sharing == Sharing::kFabric ? static_cast<void*>(grant.fabric.data()) : &fd;
    require(driver().cuMemExportToShareableHandle(shared, handle_, handle_type(sharing), 0),
            "export GPU memory", "raise the limit on open files (ulimit -n)");
    grant.descriptor = FileDescriptor(fd);
    return grant;
  }

 private:
  const Driver& driver_ = driver();  // Loading it can throw, which a destructor must not.
  CUmemGenericAllocationHandle handle_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace

/// The device attribute is not enough: fabric handles also need an IMEX channel. So try one.
bool CudaMemory::has_fabric() const {
  const Device::Scope scope(device_);
  try {
    std::ignore = Allocation(device_, 1, Sharing::kFabric).grant(Sharing::kFabric);
    return true;
  } catch (const Failure&) {
    return false;
  }
}

Region CudaMemory::create(std::size_t bytes, std::size_t cleared, Sharing sharing, Grant& grant) {
  const Device::Scope scope(device_);
  const Allocation allocation(device_, bytes, sharing, for_nics_);
  grant = allocation.grant(sharing);
  Region region = map(allocation.handle(), allocation.bytes());
  if (cleared > 0) {
    require(cudaMemsetAsync(region.data(), 0, cleared, stream_), "clear GPU memory");
    require(cudaStreamSynchronize(stream_), "clear GPU memory");
  }
  return region;
}

Region CudaMemory::attach(const Grant& grant, std::size_t bytes, Sharing sharing) {
  const Device::Scope scope(device_);
  return map(Allocation(grant, sharing).handle(), bytes);
}

void CudaMemory::borrow(const Region& region) {
  const Device::Scope scope(device_);
  const CUmemAccessDesc access{location(device_), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  require_reach(
      driver().cuMemSetAccess(std::bit_cast<CUdeviceptr>(region.data()), region.bytes, &access, 1),
      "access its memory");
}

Region CudaMemory::map(CUmemGenericAllocationHandle handle, std::size_t bytes) {
  CUdeviceptr address = 0;
  require(driver().cuMemAddressReserve(&address, bytes, 0, 0, 0), "reserve GPU addresses");
  const CUresult mapped = driver().cuMemMap(address, bytes, 0, handle, 0);
  const auto unmap = [device = device_, address, bytes, mapped,
                      maker = Process()](std::byte* /*start*/) {
    if (!maker.is_current()) return;
    const Device::Cleanup cleanup(device);
    if (mapped == CUDA_SUCCESS) driver().cuMemUnmap(address, bytes);
    driver().cuMemAddressFree(address, bytes);
  };
  Region region{{std::bit_cast<std::byte*>(address), unmap}, bytes};
  require_reach(mapped, "map GPU memory");
  borrow(region);
  return region;
}

}  // namespace shuttle::transport
