// Reads a tensor through DLPack's C exchange API, which takes a tenth of the time of a capsule or
// of PyTorch's attributes.
#pragma once

#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "python.hpp"
#include "runtime/calls/tensor.hpp"

namespace shuttle::binding {

/// The start of DLPackExchangeAPI, in major version 1. Debian's dlpack.h is too old to have it.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  const void* earlier_api;
  const void* allocate;
  const void* export_owned;
  const void* import_owned;
  int (*export_borrowed)(void* object, nb::dlpack::dltensor* tensor);

  /// Null for an older PyTorch.
  static const ExchangeApi* of(nb::handle type) {
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
    const auto* api =
        static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    return api->major == 1 && api->export_borrowed != nullptr ? api : nullptr;
  }
};

inline runtime::DType dtype_of(const nb::dlpack::dtype& dtype) {
  using runtime::DType;
  enum : std::uint8_t {
    kInt = 0,
    kUInt = 1,
    kFloat = 2,
    kBFloat = 4,
    kBool = 6,
    kE4M3 = 10,
    kE5M2 = 12
  };
  const auto is = [&](int code, int bits) { return dtype.code == code && dtype.bits == bits; };
  if (is(kBFloat, 16)) return DType::kBFloat16;
  if (is(kFloat, 16)) return DType::kFloat16;
  if (is(kFloat, 32)) return DType::kFloat32;
  if (is(kE4M3, 8)) return DType::kFloat8E4M3;
  if (is(kE5M2, 8)) return DType::kFloat8E5M2;
  if (is(kInt, 32)) return DType::kInt32;
  if (is(kInt, 64)) return DType::kInt64;
  if (is(kUInt, 8)) return DType::kUInt8;
  if (is(kUInt, 32)) return DType::kUInt32;
  return is(kBool, 8) ? DType::kBool : DType::kOther;
}

/// Nothing unless `object` is a real tensor of the usual kinds on GPU `device`, or for -1 on the
/// CPU.
inline std::optional<runtime::TensorRef> borrow(const ExchangeApi* api, nb::handle object,
                                                int device) {
  constexpr std::uint8_t kComplex =
      5;  // It may be conjugated on reading, and DLPack does not tell.
  nb::dlpack::dltensor tensor;
  if (api == nullptr) return std::nullopt;
  if (api->export_borrowed(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const bool there = device < 0 ? tensor.device.device_type == nb::device::cpu::value
                                : tensor.device.device_type == nb::device::cuda::value &&
                                      tensor.device.device_id == device;
  if (!there || tensor.ndim > runtime::kMaxDims || tensor.strides == nullptr ||
      tensor.dtype.code == kComplex)
    return std::nullopt;
  runtime::TensorRef found{object.ptr(), static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                           dtype_of(tensor.dtype), tensor.dtype.bits * tensor.dtype.lanes / 8,
                           tensor.ndim};
  std::copy_n(tensor.shape, tensor.ndim, found.shape.begin());
  std::copy_n(tensor.strides, tensor.ndim, found.strides.begin());
  return found;
}

}  // namespace shuttle::binding
