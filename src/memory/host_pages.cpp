#include "memory/host_pages.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>

namespace shuttle::transport {
namespace {

constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

}  // namespace

void discard_pages(Bytes part, bool unused) {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  void* first = part.data();
  std::size_t bytes = part.size();
  if (std::align(page, page, first, bytes) == nullptr) return;
  bytes -= bytes % page;
  ::madvise(first, bytes, MADV_REMOVE);
  // The addresses stay taken, since the whole mapping is unmapped in the end.
  if (unused) std::ignore = ::mmap(first, bytes, PROT_NONE, MAP_FIXED | kUnbacked, -1, 0);
}

struct CopyOnFork::All {
  std::mutex mutex;  // Held during a fork.
  std::set<CopyOnFork*> members;
};

CopyOnFork::CopyOnFork(Bytes mapping, Parts parts) : mapping_(mapping), parts_(std::move(parts)) {
  const std::scoped_lock lock(all().mutex);
  all().members.insert(this);
}

CopyOnFork::~CopyOnFork() {
  const std::scoped_lock lock(all().mutex);
  all().members.erase(this);
}

CopyOnFork::All& CopyOnFork::all() {
  static All* const kAll = [] {  // It is never freed: a fork can come at any time.
    const auto before = [] {
      all().mutex.lock();
      std::ranges::for_each(all().members, &CopyOnFork::make_copy);
    };
    const auto in_parent = [] {
      std::ranges::for_each(all().members, &CopyOnFork::drop_copy);
      all().mutex.unlock();
    };
    const auto in_child = [] {
      std::ranges::for_each(all().members, &CopyOnFork::use_copy);
      all().members.clear();  // Its own children inherit the copies like any memory.
      all().mutex.unlock();
    };
    ::pthread_atfork(before, in_parent, in_child);
    return new All;
  }();
  return *kAll;
}

void CopyOnFork::make_copy() {
  void* copy = ::mmap(nullptr, mapping_.size(), PROT_READ | PROT_WRITE, kUnbacked, -1, 0);
  if (copy == MAP_FAILED) return;
  copy_ = static_cast<std::byte*>(copy);
  parts_([&](Bytes part) { std::ranges::copy(part, copy_ + (part.data() - mapping_.data())); });
}

void CopyOnFork::drop_copy() {
  if (copy_ != nullptr) ::munmap(std::exchange(copy_, nullptr), mapping_.size());
}

void CopyOnFork::use_copy() {
  if (copy_ == nullptr) return;
  ::mremap(copy_, mapping_.size(), mapping_.size(), MREMAP_MAYMOVE | MREMAP_FIXED, mapping_.data());
}

}  // namespace shuttle::transport
