// The allocator behind the torch.cuda.MemPool that spans a heap. PyTorch finds its two functions in
// this library by name.
#pragma once

#include <memory>

#include "shuttle/communicator.hpp"

namespace shuttle::binding {

/// Lets this thread's next request for a segment come from `source`'s heap. Null withdraws that.
void offer_heap(std::shared_ptr<Communicator> source);

/// Whether PyTorch still holds the heap of a communicator that is gone.
bool pool_holds_closed_heaps();

}  // namespace shuttle::binding
