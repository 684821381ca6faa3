// A best-fit allocator over the heap's region.
#include "runtime/heap.hpp"

#include <algorithm>

#include "protocol/state/call_header.hpp"

namespace shuttle::runtime {
namespace {

constexpr std::size_t kGrain = 256;  // The alignment that cudaMalloc promises.

}  // namespace

void Heap::open(transport::Region region) {
  region_ = std::move(region);
  if (region_.bytes >= kGrain) free_[0] = region_.bytes / kGrain * kGrain;
  bytes_ = region_.bytes;
  if (!region_.on_host) return;
  for_children_.emplace(transport::Bytes(region_.data(), bytes()), [this](const auto& copy) {
    const std::scoped_lock lock(mutex_);
    std::size_t start = 0;
    for (const auto& [offset, size] : free_) {
      copy({region_.data() + start, offset - start});
      start = offset + size;
    }
    copy({region_.data() + start, bytes() / kGrain * kGrain - start});
  });
}

std::int64_t Heap::offset_of(const void* data, std::size_t bytes) const {
  if (bytes == 0) return 0;
  if (bytes_ == 0) return protocol::kNotInHeap;
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(region_.data());
  const bool inside = offset < region_.bytes && bytes <= region_.bytes - offset;
  return inside ? static_cast<std::int64_t>(offset) : protocol::kNotInHeap;
}

std::shared_ptr<void> Heap::allocate(std::size_t bytes) {
  if (std::max(bytes, kGrain) > bytes_) return nullptr;
  const std::size_t size = protocol::round_up(std::max(bytes, kGrain), kGrain);
  std::unique_lock lock(mutex_);
  auto best = free_.end();
  for (auto block = free_.begin(); block != free_.end(); ++block) {
    if (block->second >= size && (best == free_.end() || block->second < best->second))
      best = block;
  }
  if (best == free_.end()) return nullptr;

  const std::size_t offset = best->first;
  if (best->second > size) free_[offset + size] = best->second - size;
  free_.erase(best);
  lock.unlock();
  return {region_.data() + offset, [heap = shared_from_this(), offset, size](void* /*data*/) {
            heap->release(offset, size);
          }};
}

void Heap::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  for (const auto& [offset, bytes] : free_) discard(offset, bytes);
}

/// A rank in this process uses the same mapping, and one that is late may still write to it.
void Heap::discard(std::size_t offset, std::size_t bytes) const {
  if (!region_.on_host) return;
  transport::discard_pages({region_.data() + offset, bytes}, region_.memory.use_count() == 1);
}

void Heap::release(std::size_t offset, std::size_t bytes) {
  if (!maker_.is_current()) return;  // The lock may be held by a thread that the child lacks.
  const std::scoped_lock lock(mutex_);
  auto next = free_.lower_bound(offset);
  if (next != free_.end() && next->first == offset + bytes) {
    bytes += next->second;
    next = free_.erase(next);
  }
  if (next != free_.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
    std::prev(next)->second += bytes;
  } else {
    free_[offset] = bytes;
  }
  if (closed_) discard(std::prev(next)->first, std::prev(next)->second);
}

}  // namespace shuttle::runtime
