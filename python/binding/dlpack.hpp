// Reads a Python tensor through DLPack's C exchange API. It takes a tenth of the time of a capsule,
// which matters with twenty tensors in a call that lasts a hundred microseconds.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <tuple>
#include <vector>

#include "shuttle/types.hpp"

namespace shuttle::binding {

/// A tensor as a matrix; the first two of three dimensions count as one. It is borrowed: the Python
/// caller keeps it alive.
struct Array {
  void* data = nullptr;
  nanobind::dlpack::dtype dtype;
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  std::int64_t row_stride = 1;
  std::int64_t column_stride = 1;
};

/// The start of DLPackExchangeAPI, in major version 1.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  const void* earlier_api;
  const void* allocate;
  const void* export_owned;
  const void* import_owned;
  int (*export_borrowed)(void* object, nanobind::dlpack::dltensor* tensor);
};

inline const ExchangeApi* exchange_api_of(PyTypeObject* type) noexcept {
  // An API lives as long as the process, and the reference keeps the type's address from reuse.
  static PyTypeObject* known_type = nullptr;
  static const ExchangeApi* known_api = nullptr;
  if (type == known_type) return known_api;

  const auto capsule = nanobind::steal(
      PyObject_GetAttrString(reinterpret_cast<PyObject*>(type), "__dlpack_c_exchange_api__"));
  const auto* api = static_cast<const ExchangeApi*>(
      capsule.is_valid() ? PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api") : nullptr);
  if (api == nullptr || api->major != 1 || api->export_borrowed == nullptr) return nullptr;
  Py_INCREF(type);
  Py_XDECREF(known_type);
  known_type = type;
  known_api = api;
  return api;
}

inline bool borrow(nanobind::handle source, nanobind::dlpack::dltensor& tensor) noexcept {
  const auto* api = exchange_api_of(Py_TYPE(source.ptr()));
  if (api != nullptr && api->export_borrowed(source.ptr(), &tensor) == 0) return true;
  PyErr_Clear();
  return false;
}

/// For a PyTorch without that API, a Python function gives the same facts. Its capsules would not
/// do: in 2.8 they refuse FP8.
class Description {
 public:
  static void set_source(nanobind::callable describe) { describe_ = describe.release(); }

  /// `tensor` points into this object.
  bool read(nanobind::handle source, nanobind::dlpack::dltensor& tensor) noexcept {
    if (!describe_.is_valid()) return false;
    std::uintptr_t address = 0;
    try {
      auto fields = std::tie(address, tensor.dtype.code, tensor.dtype.bits, shape_, strides_);
      fields = nanobind::cast<Fields>(describe_(source));
    } catch (const std::exception&) {
      return false;
    }
    tensor.data = std::bit_cast<void*>(address);
    tensor.dtype.lanes = 1;
    tensor.ndim = static_cast<std::int32_t>(shape_.size());
    tensor.shape = shape_.data();
    tensor.strides = strides_.data();
    return true;
  }

 private:
  using Extents = std::vector<std::int64_t>;
  using Fields = std::tuple<std::uintptr_t, std::uint8_t, std::uint8_t, Extents, Extents>;

  static inline nanobind::handle describe_;
  Extents shape_;
  Extents strides_;
};

/// Whether a contiguous tensor's `elements` are what lies at its address. DLPack does not tell: its
/// storage may have been shrunk or freed, and a view may be negated or conjugated on reading.
inline bool holds_its_values(nanobind::handle source, const nanobind::dlpack::dltensor& tensor,
                             std::int64_t elements) {
  namespace nb = nanobind;
  constexpr std::uint8_t kComplex = 5;
  // Interned once, since a call looks them up for each input.
  static const auto kNames = [] {
    const std::array names{"untyped_storage", "nbytes", "storage_offset", "is_neg"};
    std::array<PyObject*, names.size()> interned{};
    std::ranges::transform(names, interned.begin(), PyUnicode_InternFromString);
    return interned;
  }();
  const auto [storage, bytes, offset, is_neg] = kNames;
  const auto ask = [](nb::handle object, PyObject* method) {
    PyObject* answer = PyObject_CallMethodNoArgs(object.ptr(), method);
    if (answer == nullptr) throw nb::python_error();
    return nb::steal(answer);
  };
  if (elements == 0) return true;
  if (tensor.data == nullptr || tensor.dtype.code == kComplex) return false;
  const std::int64_t end = nb::cast<std::int64_t>(ask(source, offset)) + elements;
  return end * tensor.dtype.bits * tensor.dtype.lanes / 8 <=
             nb::cast<std::int64_t>(ask(ask(source, storage), bytes)) &&
         ask(source, is_neg).is(Py_False);
}

/// Whether `source` is plain, contiguous, aligned, on GPU `device` (-1: the CPU), and of `shape`,
/// where -1 stands for any size. PyTorch's own attributes take five times as long to tell.
inline bool is_ready(nanobind::handle source, int device, const nanobind::tuple& shape) {
  namespace nb = nanobind;
  nb::dlpack::dltensor tensor;
  if (!borrow(source, tensor) || static_cast<std::size_t>(tensor.ndim) != shape.size())
    return false;
  bool ready = device < 0 ? tensor.device.device_type == nb::device::cpu::value
                          : tensor.device.device_type == nb::device::cuda::value &&
                                tensor.device.device_id == device;
  std::int64_t stride = 1;
  for (int i = tensor.ndim - 1; i >= 0; --i) {
    const auto wanted = nb::cast<std::int64_t>(shape[i]);
    ready &= wanted == -1 || wanted == tensor.shape[i];
    ready &= tensor.strides == nullptr || tensor.strides[i] == stride;
    stride *= tensor.shape[i];
  }
  return ready &&
         (reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset) % kRowAlignment ==
             0 &&
         holds_its_values(source, tensor, stride);
}

}  // namespace shuttle::binding

template <>
struct nanobind::detail::type_caster<shuttle::binding::Array> {
  NB_TYPE_CASTER(shuttle::binding::Array, const_name("Tensor"))

  bool from_python(handle source, auto /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    dlpack::dltensor tensor;
    shuttle::binding::Description description;
    if (!shuttle::binding::borrow(source, tensor) && !description.read(source, tensor))
      return false;
    if (tensor.ndim > 3) return false;
    value = {static_cast<std::byte*>(tensor.data) + tensor.byte_offset, tensor.dtype};
    if (tensor.ndim > 0) value.rows = tensor.shape[0];
    if (tensor.ndim < 2) return true;
    const int last = tensor.ndim - 1;
    if (last == 2) value.rows *= tensor.shape[1];
    value.columns = tensor.shape[last];
    // A dimension of one may have any stride.
    const int rows = last == 2 && tensor.shape[1] > 1 ? 1 : 0;
    const bool plain = tensor.strides == nullptr || value.rows <= 1;
    value.row_stride = plain ? value.columns : tensor.strides[rows];
    value.column_stride = tensor.strides == nullptr ? 1 : tensor.strides[last];
    return true;
  }
};
