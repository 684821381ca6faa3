// PyTorch, as the framework of one call.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "call_scope.hpp"
#include "gil.hpp"
#include "runtime/calls/framework.hpp"
#include "torch_heap.hpp"

namespace shuttle::binding {

using runtime::TensorRef;

class TorchTensors final : public runtime::Framework {
 public:
  TorchTensors(Communicator& communicator, CallScope& scope, TorchHeap& heap)
      : communicator_(communicator), scope_(scope), heap_(heap) {
    held_.reserve(kUsualTensors);
  }

  TensorRef read(const char* name, runtime::Object object, bool in_place) override;
  TensorRef contiguous_copy(const TensorRef& tensor) override;
  void mark_written(const TensorRef& tensor) override;
  TensorRef allocate(const runtime::Allocation& allocation) override;
  TensorRef trim(const TensorRef& tensor, std::int64_t rows) override;
  std::string dtype_name(runtime::DType dtype, runtime::Object like) override;

  /// The tensors that it has made.
  std::vector<nb::object> take() { return std::move(held_); }

  void unlock() override { unlocked_.emplace(); }
  void lock() noexcept override { unlocked_.reset(); }

 private:
  static constexpr std::size_t kUsualTensors = 16;

  TensorRef read_unusual(const char* name, nb::handle object, bool in_place);
  TensorRef hold(nb::object tensor);

  Communicator& communicator_;
  CallScope& scope_;
  TorchHeap& heap_;
  std::vector<nb::object> held_;
  std::optional<WithoutGil> unlocked_;
};

/// Where a tensor's elements start now.
void* address_of(nb::handle tensor, int device);

inline nb::handle object_of(runtime::Object object) {
  return object == nullptr ? Py_None : static_cast<PyObject*>(object);
}
inline nb::handle object_of(const TensorRef& tensor) { return object_of(tensor.object); }

/// For an argument that may be left out. One that may not is passed on even if it is None.
inline runtime::Object unless_none(nb::handle tensor) {
  return tensor.is_none() ? nullptr : tensor.ptr();
}

}  // namespace shuttle::binding
