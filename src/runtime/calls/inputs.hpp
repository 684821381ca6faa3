// Checks of a call's input tensors. They throw a BadArgument before anything has been sent.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>

#include "runtime/calls/framework.hpp"

namespace shuttle::runtime {

/// A set of DTypes.
struct DTypes {
  unsigned bits = 0;

  constexpr DTypes(std::initializer_list<DType> dtypes) {
    for (const DType dtype : dtypes) add(dtype);
  }
  constexpr void add(DType dtype) { bits |= 1U << static_cast<unsigned>(dtype); }
  [[nodiscard]] constexpr bool has(DType dtype) const {
    return (bits >> static_cast<unsigned>(dtype) & 1U) != 0;
  }
};

inline constexpr DTypes kAnyDType{};
inline constexpr DTypes kIdDTypes{DType::kInt32, DType::kInt64};
inline constexpr DTypes kSumDTypes{DType::kBFloat16, DType::kFloat16, DType::kFloat32};
inline constexpr DTypes kWeightDTypes{DType::kFloat32};

inline constexpr std::int64_t kAnySize = -1;

struct InputShape {
  int dims = 0;
  Extents sizes{};

  constexpr InputShape(std::initializer_list<std::int64_t> given) {
    for (const std::int64_t size : given) sizes[dims++] = size;
  }
};

enum class Access : std::uint8_t {
  kRows,     // Contiguous and aligned. It is copied if it is not.
  kStrided,  // Any strides will do.
  kInPlace,  // Contiguous, and no copy would do.
  kWritten,  // The same, and the call writes to it.
};

void expect_shape(const char* name, const TensorRef& tensor, const InputShape& shape);

/// An argument that was left out gives an empty TensorRef.
TensorRef take(Framework& framework, const char* name, Object object, const InputShape& shape,
               DTypes dtypes = kAnyDType, Access access = Access::kRows);

/// Two checks that several calls share.
TensorRef take_ids(Framework& framework, Object ids, const InputShape& shape,
                   Access access = Access::kRows);
TensorRef take_weights(Framework& framework, Object weights, const InputShape& shape,
                       Access access = Access::kRows);

/// Null if it was left out. It is the tensor's first element, whatever its shape.
const float* take_global_scale(Framework& framework, Object global_scale);

/// An empty tensor's pointer is null, so the C++ API is told apart from it whether it was given.
template <typename T>
std::optional<const T*> if_given(const TensorRef& tensor) {
  return tensor ? std::optional(tensor.as<const T>()) : std::nullopt;
}

inline std::optional<ExpertIds> ids_if_given(const TensorRef& ids) {
  return ids ? std::optional(ids.ids()) : std::nullopt;
}

}  // namespace shuttle::runtime
