// PyTorch tensors in a communicator's heap.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "block_reuse.hpp"

namespace shuttle::binding {

/// PyTorch serves requests up to this size from segments of their own.
inline constexpr std::int64_t kSmallBytes = 1 << 20;

class TorchHeap {
 public:
  /// On a GPU: makes `pool` take `bytes` of the heap as its one segment, and leave that free.
  /// `owner` is the key of the stream that the segment is to belong to. False if PyTorch would not.
  bool adopt_pool(const std::shared_ptr<Communicator>& communicator, int device, nb::tuple pool,
                  nb::tuple owner, std::int64_t bytes);
  /// PyTorch cannot resize a CPU storage in memory that it did not allocate, and so not every
  /// caller can have results there.
  void use_host_memory() { bytes_ = INT64_MAX; }
  /// On a GPU, for a deferred heap: the first `allocate` that finds it made calls `make_pool`.
  void defer_pool(nb::object make_pool) { make_pool_ = std::move(make_pool); }
  void close() {
    bytes_ = 0;
    make_pool_.reset();
  }

  /// A contiguous tensor of `bytes`, or a null object if it does not fit.
  nb::object allocate(Communicator& communicator, CallScope& scope, const TensorSpec& spec,
                      std::int64_t bytes);

 private:
  struct Block {
    nb::weakref storage;
    nb::object address;
    std::int64_t bytes;
  };

  /// False if the live tensors leave too little. PyTorch takes hundreds of microseconds to fail.
  bool may_fit(std::int64_t bytes);
  [[nodiscard]] nb::object from_pool(int device, const TensorSpec& spec) const;

  std::int64_t bytes_ = 0;
  nb::object make_pool_;
  nb::object pool_;
  nb::object owner_;
  BlockReuse reuse_;
  std::vector<Block> blocks_;     // Given out on a GPU, and perhaps freed since.
  std::int64_t given_bytes_ = 0;  // Of those.
};

}  // namespace shuttle::binding
