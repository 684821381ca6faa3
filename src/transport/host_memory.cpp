#include "transport/host_memory.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <mutex>
#include <set>

#include "transport/failure.hpp"
#include "transport/process.hpp"

namespace shuttle::transport {
namespace {

constexpr const char* kAskForLess = "ask for a smaller heap, or less staging";

std::size_t installed_bytes() {
  struct sysinfo info{};
  if (::sysinfo(&info) != 0) return SIZE_MAX;
  return (info.totalram + info.totalswap) * info.mem_unit;
}

Region map(const Grant& grant, std::size_t bytes, int flags) {
  void* address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, grant.descriptor.get(), 0);
  if (address == MAP_FAILED) {
    throw Failure::from_errno(concat("map ", bytes, " bytes").c_str(), kAskForLess);
  }
  const auto unmap = [bytes, maker = Process()](std::byte* start) {
    if (maker.is_current()) ::munmap(start, bytes);  // A child may have put others there.
  };
  return {{static_cast<std::byte*>(address), unmap}, bytes};
}

/// A heap's shared mapping, and a private one of the same memory that this process never touches.
/// A forked child puts the second in the place of the first. So it can read the results that it
/// inherits, and what it writes to them is its own.
class HeapMappings {
 public:
  HeapMappings(Region shared, Region spare) : shared_(std::move(shared)), spare_(std::move(spare)) {
    const std::scoped_lock lock(all().mutex);
    all().heaps.insert(this);
  }
  HeapMappings(const HeapMappings&) = delete;
  HeapMappings& operator=(const HeapMappings&) = delete;
  ~HeapMappings() {
    const std::scoped_lock lock(all().mutex);
    all().heaps.erase(this);
  }

  void discard(std::size_t offset, std::size_t bytes, bool unused) const {
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    const std::size_t first = (offset + page - 1) / page * page;
    const std::size_t last = (offset + bytes) / page * page;
    if (first >= last) return;
    ::madvise(shared_.data() + first, last - first, MADV_REMOVE);
    if (!unused) return;
    // The addresses stay taken, since the whole range is unmapped in the end.
    for (const Region* region : {&shared_, &spare_}) {
      std::ignore = ::mmap(region->data() + first, last - first, PROT_NONE,
                           MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    }
  }

 private:
  struct All {
    std::mutex mutex;
    std::set<HeapMappings*> heaps;
  };

  static All& all() {
    static All* const kAll = [] {  // It is never freed: a fork can come at any time.
      ::pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); },
                       [] {
                         for (const HeapMappings* heap : all().heaps) heap->make_private();
                         all().heaps.clear();
                         all().mutex.unlock();
                       });
      return new All;
    }();
    return *kAll;
  }

  void make_private() const {
    ::mremap(spare_.data(), spare_.bytes, spare_.bytes, MREMAP_MAYMOVE | MREMAP_FIXED,
             shared_.data());
  }

  Region shared_;
  Region spare_;
};

}  // namespace

Region HostMemory::create(std::size_t bytes, std::size_t /*cleared*/, Sharing sharing,
                          Grant& grant) {
  // Pages come only when touched, so the system would accept any size and kill the process later.
  if (bytes > installed_bytes()) {
    throw Failure(concat("cannot allocate ", bytes, " bytes on a host with ", installed_bytes()),
                  kAskForLess);
  }
  grant.descriptor = Descriptor(::memfd_create("shuttle", MFD_CLOEXEC));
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
  Region region = map(grant, bytes, MAP_SHARED);
  ::madvise(region.data(), bytes, MADV_DONTFORK);  // A child would keep the memory alive.
  return region;
}

Region HostMemory::create_heap(std::size_t bytes, Sharing sharing, Grant& grant) {
  const Region shared = create(bytes, 0, sharing, grant);
  const auto mappings =
      std::make_shared<HeapMappings>(shared, map(grant, bytes, MAP_PRIVATE | MAP_NORESERVE));
  const auto discard = [heap = mappings.get()](std::size_t offset, std::size_t size, bool unused) {
    heap->discard(offset, size, unused);
  };
  return {{mappings, shared.data()}, bytes, discard};
}

}  // namespace shuttle::transport
