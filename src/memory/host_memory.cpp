#include "memory/host_memory.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include "common/failure.hpp"
#include "common/process.hpp"

namespace shuttle::transport {
namespace {

constexpr const char* kAskForLess = "ask for a smaller heap, or less staging";

std::size_t installed_bytes() {
  struct sysinfo info{};
  if (::sysinfo(&info) != 0) return SIZE_MAX;
  return (info.totalram + info.totalswap) * info.mem_unit;
}

}  // namespace

Region HostMemory::create(std::size_t bytes, std::size_t /*cleared*/, Sharing sharing,
                          Grant& grant) {
  // Pages come only when touched, so the system would accept any size and kill the process later.
  if (bytes > installed_bytes()) {
    throw Failure(concat("cannot allocate ", bytes, " bytes on a host with ", installed_bytes()),
                  kAskForLess);
  }
  grant.descriptor = FileDescriptor(::memfd_create("shuttle", MFD_CLOEXEC));
  if (!grant.descriptor) throw Failure::from_errno("create shared memory", "allow memfd_create");
  if (::ftruncate(grant.descriptor.get(), static_cast<off_t>(bytes)) != 0) {
    throw Failure::from_errno(concat("allocate ", bytes, " bytes").c_str(), kAskForLess);
  }
  return attach(grant, bytes, sharing);
}

Region HostMemory::attach(const Grant& grant, std::size_t bytes, Sharing /*sharing*/) {
  // A mapping may be longer than its file, and a touch of the rest would kill the process.
  struct stat file{};
  if (::fstat(grant.descriptor.get(), &file) == 0 &&
      static_cast<std::size_t>(file.st_size) < bytes) {
    throw Failure(concat("cannot map ", bytes, " bytes of memory that has ", file.st_size),
                  "check the all-gather");
  }
  void* address =
      ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, grant.descriptor.get(), 0);
  if (address == MAP_FAILED) {
    throw Failure::from_errno(concat("map ", bytes, " bytes").c_str(), kAskForLess);
  }
  ::madvise(address, bytes, MADV_DONTFORK);  // A child would keep the memory alive.
  const auto unmap = [bytes, maker = Process()](std::byte* start) {
    if (maker.is_current()) ::munmap(start, bytes);  // A child may have put others there.
  };
  return {{static_cast<std::byte*>(address), unmap}, bytes, /*on_host=*/true};
}

}  // namespace shuttle::transport
