// A framework's tensor, as far as a call needs to know it.
#pragma once

#include <array>
#include <cstdint>

#include "shuttle/types.hpp"

namespace shuttle::runtime {

/// The framework's own tensor, such as a Python object. Only `Framework` looks inside. Null stands
/// for an argument that was left out.
using Object = void*;

/// The first seven are those of `Type`.
enum class DType : std::uint8_t {
  kBFloat16,
  kFloat16,
  kFloat32,
  kFloat8E4M3,
  kFloat8E5M2,
  kInt32,
  kInt64,
  kBool,
  kUInt8,
  kUInt32,
  kOther,
};
static_assert(static_cast<int>(DType::kBool) == static_cast<int>(Type::kByte));

inline constexpr int kMaxDims = 3;
using Extents = std::array<std::int64_t, kMaxDims>;

/// It owns nothing: the framework keeps the tensor alive until the call returns.
struct TensorRef {
  Object object = nullptr;
  void* data = nullptr;  // Null also in a tensor that has no elements.
  DType dtype = DType::kOther;
  int item_bytes = 1;
  int dims = 0;  // It may exceed kMaxDims, but then no call takes the tensor.
  Extents shape{};
  Extents strides{};  // In elements.

  explicit operator bool() const { return object != nullptr; }

  template <typename T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data);
  }
  [[nodiscard]] Type type() const {
    return dtype < DType::kBool ? static_cast<Type>(dtype) : Type::kByte;
  }
  /// The last dimension, in elements of `type()`.
  [[nodiscard]] std::int64_t hidden() const {
    return shape[dims - 1] * item_bytes / size_of(type());
  }
  [[nodiscard]] ExpertIds ids() const { return {data, type(), static_cast<int>(shape[1])}; }

  [[nodiscard]] bool contiguous() const {
    bool dense = true;
    std::int64_t elements = 1;
    for (int i = dims - 1; i >= 0; --i) {
      dense &= shape[i] == 1 || strides[i] == elements;
      elements *= shape[i];
    }
    return dense || elements == 0;
  }
  [[nodiscard]] bool aligned() const {
    return reinterpret_cast<std::uintptr_t>(data) % kRowAlignment == 0;
  }
};

}  // namespace shuttle::runtime
