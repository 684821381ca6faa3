#include "pool.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <new>
#include <utility>

#include "backend/cuda/gpus.hpp"

namespace shuttle::binding {
namespace {

thread_local std::shared_ptr<Communicator> offered;

/// The heap blocks that PyTorch holds. Never destroyed: it may release one as the process ends.
struct Segments {
  struct Block {
    std::shared_ptr<void> memory;
    std::weak_ptr<Communicator> source;
  };

  std::mutex mutex;
  std::map<void*, Block> blocks;

  static Segments& get() {
    static auto* const kSegments = new Segments;
    return *kSegments;
  }
};

}  // namespace

HeapOffer::HeapOffer(std::shared_ptr<Communicator> source) { offered = std::move(source); }
HeapOffer::~HeapOffer() { offered = nullptr; }

bool pool_holds_closed_heaps() {
  Segments& segments = Segments::get();
  const std::scoped_lock lock(segments.mutex);
  return std::ranges::any_of(segments.blocks,
                             [](const auto& entry) { return entry.second.source.expired(); });
}

/// PyTorch asks once for the segment that spans the heap, and after that only when a tensor does
/// not fit. Returning null would make it synchronize the device and empty all its caches. Throwing
/// leaves its state as it was, and reaches Python in microseconds.
extern "C" [[gnu::visibility("default")]] void* shuttle_pool_allocate(std::size_t bytes,
                                                                      int /*device*/,
                                                                      Stream /*stream*/) {
  const std::shared_ptr<Communicator> source = std::exchange(offered, nullptr);
  const std::shared_ptr<void> block = source ? source->allocate_in_heap(bytes) : nullptr;
  if (!block) throw std::bad_alloc();
  Segments& segments = Segments::get();
  const std::scoped_lock lock(segments.mutex);
  // PyTorch counts on a release to wait: a kernel may still be using a tensor that was freed.
  segments.blocks[block.get()] = {cuda_backend::released_when_idle(block), source};
  return block.get();
}

extern "C" [[gnu::visibility("default")]] void shuttle_pool_release(void* address,
                                                                    std::size_t /*bytes*/,
                                                                    int /*device*/,
                                                                    Stream /*stream*/) {
  Segments& segments = Segments::get();
  const std::scoped_lock lock(segments.mutex);
  segments.blocks.erase(address);
}

}  // namespace shuttle::binding
