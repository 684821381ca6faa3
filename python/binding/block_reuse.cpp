#include "block_reuse.hpp"

#include "gil.hpp"

namespace shuttle::binding {

bool BlockReuse::admit(CallScope& scope, nb::handle tensor, std::uintptr_t address,
                       std::int64_t bytes) {
  // The pool gives out only free memory, so this also finds a block that another thread has freed.
  const Range block{address, address + bytes};
  const auto overlaps = [&](const Range& old) {
    return old.begin < block.end && block.begin < old.end;
  };
  const nb::handle caller = scope.caller();
  freed_ += std::erase_if(unrecorded_, overlaps);

  if (!stream_.is_valid()) stream_ = nb::borrow(caller);
  const bool follows = scope.launch().after == nullptr && caller.is(stream_);
  in_order_ &= follows;
  if (!follows && !freed_blocks_are_idle()) return false;
  if (in_order_ && scope.launch().wait) {
    unrecorded_.push_back(block);
  } else {
    scope.keep_result(tensor, /*in_heap=*/true);
  }
  return true;
}

/// A call that finds them busy goes without the heap. Waiting would cost it its overlap.
bool BlockReuse::freed_blocks_are_idle() {
  const std::uint64_t freed = freed_;  // Other threads may run whenever Python does.
  if (idle_ >= freed) return true;
  if (truth(run_python(stream_.attr("query"_name)))) {
    idle_ = freed;
    return true;
  }
  if (marker_.freed < freed) marker_ = {run_python(stream_.attr("record_event"_name)), freed};
  const Marker marker = marker_;
  if (truth(run_python(marker.event.attr("query"_name)))) idle_ = marker.freed;
  return idle_ >= freed;
}

}  // namespace shuttle::binding
