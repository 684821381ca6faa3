// Hands out blocks of this rank's heap: the memory for tensors that local peers can reach in place.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "common/process.hpp"
#include "memory/host_pages.hpp"
#include "memory/memory.hpp"

namespace shuttle::runtime {

/// Each block holds on to the heap, so it outlives the communicator. Any thread may release one.
class Heap : public std::enable_shared_from_this<Heap> {
 public:
  explicit Heap(transport::Region region) { open(std::move(region)); }

  /// Gives memory to a heap that has none. Other threads may be using it meanwhile.
  void open(transport::Region region);

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  /// Where `bytes` at `data` lie in the heap, or kNotInHeap. No bytes at all are always at 0.
  [[nodiscard]] std::int64_t offset_of(const void* data, std::size_t bytes) const;
  /// The smallest free block that fits, or null.
  std::shared_ptr<void> allocate(std::size_t bytes);
  /// For when no more will be allocated. Where the memory allows it, the blocks that are left then
  /// hold only their own pages.
  void close();

 private:
  void release(std::size_t offset, std::size_t bytes);
  void discard(std::size_t offset, std::size_t bytes) const;

  transport::Region region_;
  std::atomic<std::size_t> bytes_ = 0;  // Stored last. While it is 0, `region_` must not be read.
  transport::Process maker_;
  std::mutex mutex_;
  std::map<std::size_t, std::size_t> free_;  // Offset to size. No two are adjacent.
  bool closed_ = false;
  std::optional<transport::CopyOnFork> for_children_;  // Last, since a fork reads the others.
};

}  // namespace shuttle::runtime
