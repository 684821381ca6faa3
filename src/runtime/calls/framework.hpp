// What a call on tensors asks of the framework that owns them. The binding implements it for
// PyTorch; nothing in src/ knows of Python.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/calls/tensor.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::runtime {

enum class Placing : std::uint8_t {
  kOrdinary,
  kHeapIfLarge,  // A small one passes through the window at no cost.
  kHeap,         // If it fits there.
};

struct Allocation {
  DType dtype;
  Object like;  // An input of that dtype, which is needed if it is kOther.
  int item_bytes;
  Placing placing;
  int dims;
  Extents shape;
  Extents strides;
};

/// One serves one call, and keeps what it gives out from being reused until the call's kernels end.
class Framework {
 public:
  /// Throws a BadArgument unless `object` is a tensor on the communicator's device. One whose
  /// values are not what lies in its memory is copied, or refused if it is needed `in_place`.
  virtual TensorRef read(const char* name, Object object, bool in_place) = 0;
  virtual TensorRef contiguous_copy(const TensorRef& tensor) = 0;
  /// So that a backward pass that has saved the old values fails, and does not use the new ones.
  virtual void mark_written(const TensorRef& tensor) = 0;
  virtual TensorRef allocate(const Allocation& allocation) = 0;
  /// The first `rows` of a tensor from `allocate`, in the same storage.
  virtual TensorRef trim(const TensorRef& tensor, std::int64_t rows) = 0;
  /// As users write it. `like` is as in Allocation.
  virtual std::string dtype_name(DType dtype, Object like) = 0;

  /// The framework's lock, which for Python is the GIL. The other methods need it.
  virtual void unlock() = 0;
  virtual void lock() noexcept = 0;

 protected:
  ~Framework() = default;
};

/// What every call on tensors starts from.
struct TensorCall {
  Communicator& communicator;
  Framework& framework;
  Launch launch;

  /// Runs what launches or waits. Even a launch can wait: for another thread's call, or for room
  /// on a stream that a failure holds until the framework has been told.
  template <typename Action>
  [[nodiscard]] auto unlocked(Action action) const {
    struct Relock {
      Framework& framework;
      ~Relock() { framework.lock(); }
    };
    framework.unlock();
    const Relock relock{framework};
    return action();
  }
};

}  // namespace shuttle::runtime
