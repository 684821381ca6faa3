// When a freed block of a GPU's heap may serve again.
#pragma once

#include <cstdint>
#include <vector>

#include "call_scope.hpp"

namespace shuttle::binding {

/// The heap's blocks belong to a stream that never runs anything. A tensor there is recorded on the
/// streams that use it, and PyTorch then hands its block out only when their work has finished. A
/// host that runs ahead of the GPU would so lose the heap.
///
/// But peers touch a new tensor only after this rank's header, which is in stream order. So while
/// all calls are in the order of one stream, their tensors are not recorded, and a freed block
/// serves at once. The first call that is not, and that could overtake the work on such a block,
/// ends this for good.
class BlockReuse {
 public:
  /// Whether the call may use a tensor that the pool has just given it. If so, this keeps its block
  /// from being used again too soon.
  bool admit(CallScope& scope, nb::handle tensor, std::uintptr_t address, std::int64_t bytes);

 private:
  struct Range {
    std::uintptr_t begin;
    std::uintptr_t end;
  };
  /// An event that follows all work on the first `freed` blocks.
  struct Marker {
    nb::object event;
    std::uint64_t freed = 0;
  };

  bool freed_blocks_are_idle();

  nb::object stream_;              // Of the tensors that were not recorded.
  std::vector<Range> unrecorded_;  // Their blocks, until one is seen to have been freed.
  bool in_order_ = true;
  std::uint64_t freed_ = 0;  // How many have been,
  std::uint64_t idle_ = 0;   // and with how many of those the stream is known to have finished.
  Marker marker_;
};

}  // namespace shuttle::binding
