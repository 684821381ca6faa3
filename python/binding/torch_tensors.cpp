#include "torch_tensors.hpp"

#include <bit>
#include <utility>

#include "dlpack.hpp"
#include "errors.hpp"
#include "runtime/calls/checks.hpp"
#include "torch.hpp"

namespace shuttle::binding {
namespace {

using runtime::BadArgument;
using runtime::DType;

struct Exchange {
  const ExchangeApi* api = ExchangeApi::of(torch().tensor_type);
};

std::int64_t ask(nb::handle object, nb::handle method) {
  return nb::cast<std::int64_t>(object.attr(method)());
}

nb::object tuple_of(const runtime::Extents& sizes, int dims) {
  nb::object tuple = checked(PyTuple_New(dims));
  for (int i = 0; i < dims; ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(sizes[i]).release().ptr());
  return tuple;
}

/// For a tensor with memory of its own.
TensorRef describe(nb::handle tensor, int device) {
  if (const auto borrowed = borrow(looked_up<Exchange>().api, tensor, device)) return *borrowed;
  const nb::object shape = tensor.attr("shape"_name);
  const nb::object strides = tensor.attr("stride"_name)();
  TensorRef found{tensor.ptr(), std::bit_cast<void*>(ask(tensor, "data_ptr"_name)),
                  torch().dtype_of(tensor.attr("dtype"_name)),
                  nb::cast<int>(tensor.attr("itemsize"_name)), static_cast<int>(nb::len(shape))};
  for (int i = 0; i < std::min(found.dims, runtime::kMaxDims); ++i) {
    found.shape[i] = nb::cast<std::int64_t>(shape[i]);
    found.strides[i] = nb::cast<std::int64_t>(strides[i]);
  }
  return found;
}

/// The bytes of its storage up to a tensor's last element. The storage may have been shrunk or
/// freed since the tensor was made.
std::int64_t bytes_needed(const TensorRef& tensor) {
  std::int64_t last = 0;
  for (int i = 0; i < std::min(tensor.dims, runtime::kMaxDims); ++i) {
    if (tensor.shape[i] == 0) return 0;
    last += (tensor.shape[i] - 1) * tensor.strides[i];
  }
  return (ask(object_of(tensor), "storage_offset"_name) + last + 1) * tensor.item_bytes;
}

/// Whether it is of a subclass that keeps its values elsewhere than at its own address.
bool is_wrapper(nb::handle tensor) {
  const nb::handle method = "__torch_dispatch__"_name;
  return !nb::getattr(tensor.type(), method).is(nb::getattr(torch().tensor_type, method));
}

void expect_on_device(const char* name, nb::handle tensor, const Device& device) {
  if (!nb::isinstance(tensor, torch().tensor_type))
    throw BadArgument(concat(name, " is a ", type_name_of(tensor), "; pass a tensor"));
  const nb::object found = tensor.attr("device"_name);
  if (found.equal(device.torch_device)) return;
  const bool same_kind = found.attr("type").equal(device.torch_device.attr("type"));
  throw BadArgument(concat(name, " is on ", text_of(found), " but the communicator is on ",
                           text_of(device.torch_device), "; move it there",
                           same_kind ? "" : ", or set SHUTTLE_BACKEND"));
}

std::int64_t bytes_held(const char* name, nb::handle tensor) {
  try {
    const nb::object storage = tensor.attr("untyped_storage"_name)();
    tensor.attr("stride"_name)();  // A nested tensor has a storage, but none of these.
    return ask(storage, "data_ptr"_name) == 0 ? 0 : ask(storage, "nbytes"_name);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError) || is_shuttle_error(error.value())) throw;
    throw BadArgument(concat(name,
                             " has no memory of its own, as when it is sparse or under vmap; pass"
                             " a plain, dense tensor"));
  }
}

nb::object dtype_object(DType dtype, runtime::Object like) {
  return dtype == DType::kOther ? object_of(like).attr("dtype"_name)
                                : nb::borrow(torch().dtype(dtype));
}

}  // namespace

void* address_of(nb::handle tensor, int device) { return describe(tensor, device).data; }

TensorRef TorchTensors::read(const char* name, runtime::Object object, bool in_place) {
  const nb::handle tensor = object_of(object);
  // The quick test, which nearly every input passes.
  const auto plain = tensor.type().is(torch().tensor_type)
                         ? borrow(looked_up<Exchange>().api, tensor, scope_.device().index)
                         : std::nullopt;
  if (!plain || plain->data == nullptr || truth(tensor.attr("is_neg"_name)()) ||
      bytes_needed(*plain) > ask(tensor.attr("untyped_storage"_name)(), "nbytes"_name))
    return read_unusual(name, tensor, in_place);
  scope_.keep(tensor);
  return *plain;
}

TensorRef TorchTensors::read_unusual(const char* name, nb::handle object, bool in_place) {
  expect_on_device(name, object, scope_.device());
  nb::object tensor = nb::borrow(object);
  if (is_wrapper(tensor) && !in_place) {
    // This waits for a functional collective's result, and gives a plain tensor.
    tensor = tensor.attr("detach"_name)().attr("clone"_name)();
  }
  if (is_wrapper(tensor)) {
    throw BadArgument(concat(name, " is a ", type_name_of(tensor),
                             ", which holds its values elsewhere; pass a plain tensor, as from its"
                             " to_local() or wait()"));
  }
  const std::int64_t held = bytes_held(name, tensor);
  const TensorRef found = hold(tensor);
  const std::int64_t needed = bytes_needed(found);
  runtime::expect(needed <= held, name, " needs ", needed, " bytes of its storage, which has ",
                  held, "; do not free or shrink that before the call");
  scope_.keep(object);
  if (!tensor.is(object)) scope_.keep_result(tensor, /*in_heap=*/false);

  if (!truth(tensor.attr("is_neg"_name)()) && !truth(tensor.attr("is_conj"_name)())) return found;
  runtime::expect(!in_place, name, " is a negated view; pass its resolve_neg()");
  return contiguous_copy(found);
}

TensorRef TorchTensors::contiguous_copy(const TensorRef& tensor) {
  nb::object copy = object_of(tensor).attr("detach"_name)().attr("clone"_name)(
      nb::arg("memory_format") = torch().contiguous_format);
  scope_.keep_result(copy, /*in_heap=*/false);
  return hold(std::move(copy));
}

void TorchTensors::mark_written(const TensorRef& tensor) {
  torch().increment_versions(nb::make_tuple(object_of(tensor)));
}

TensorRef TorchTensors::allocate(const runtime::Allocation& allocation) {
  const TensorSpec spec{tuple_of(allocation.shape, allocation.dims),
                        tuple_of(allocation.strides, allocation.dims),
                        dtype_object(allocation.dtype, allocation.like)};
  if (allocation.placing != runtime::Placing::kOrdinary) {
    const std::int64_t bytes = allocation.shape[0] * allocation.strides[0] * allocation.item_bytes;
    if (allocation.placing == runtime::Placing::kHeap || bytes > kSmallBytes) {
      nb::object in_heap = heap_.allocate(communicator_, scope_, spec, bytes);
      if (in_heap.is_valid()) return hold(std::move(in_heap));
    }
  }
  return hold(scope_.empty(spec));
}

TensorRef TorchTensors::trim(const TensorRef& tensor, std::int64_t rows) {
  runtime::Extents shape = tensor.shape;
  shape[0] = rows;
  return hold(torch().reinterpret(object_of(tensor), tuple_of(shape, tensor.dims),
                                  tuple_of(tensor.strides, tensor.dims), 0));
}

std::string TorchTensors::dtype_name(DType dtype, runtime::Object like) {
  return text_of(dtype_object(dtype, like));
}

TensorRef TorchTensors::hold(nb::object tensor) {
  return describe(held_.emplace_back(std::move(tensor)), scope_.device().index);
}

}  // namespace shuttle::binding
