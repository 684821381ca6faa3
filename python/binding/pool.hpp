// The allocator behind the torch.cuda.MemPool that spans a heap. PyTorch finds its two functions in
// this library by name.
#pragma once

#include <memory>

#include "shuttle/communicator.hpp"

namespace shuttle::binding {

/// While one lives, this thread's next request for a segment is served from `source`'s heap.
class HeapOffer {
 public:
  explicit HeapOffer(std::shared_ptr<Communicator> source);
  HeapOffer(const HeapOffer&) = delete;
  HeapOffer& operator=(const HeapOffer&) = delete;
  ~HeapOffer();
};

/// Whether PyTorch still holds the heap of a communicator that is gone.
bool pool_holds_closed_heaps();

}  // namespace shuttle::binding
