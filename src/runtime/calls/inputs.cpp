#include "runtime/calls/inputs.hpp"

#include <algorithm>
#include <string>

#include "runtime/calls/checks.hpp"

namespace shuttle::runtime {
namespace {

std::string listed(const Extents& sizes, int dims) {
  std::string text;
  for (int i = 0; i < std::min(dims, kMaxDims); ++i) {
    text += concat(i == 0 ? "" : ", ", sizes[i] == kAnySize ? "any" : std::to_string(sizes[i]));
  }
  return dims > kMaxDims ? text + ", ..." : text;
}

void expect_dtype(Framework& framework, const char* name, const TensorRef& tensor, DTypes dtypes) {
  if (dtypes.bits == kAnyDType.bits || dtypes.has(tensor.dtype)) return;
  std::string choices;
  for (int i = 0; i < static_cast<int>(DType::kOther); ++i) {
    if (!dtypes.has(static_cast<DType>(i))) continue;
    choices += (choices.empty() ? "" : " or ") + framework.dtype_name(static_cast<DType>(i), {});
  }
  throw BadArgument(concat(name, " has dtype ", framework.dtype_name(tensor.dtype, tensor.object),
                           "; pass ", choices));
}

}  // namespace

void expect_shape(const char* name, const TensorRef& tensor, const InputShape& shape) {
  bool fits = tensor.dims == shape.dims;
  for (int i = 0; i < shape.dims; ++i)
    fits &= shape.sizes[i] == kAnySize || shape.sizes[i] == tensor.shape[i];
  if (fits) return;
  throw BadArgument(concat(name, " has shape [", listed(tensor.shape, tensor.dims),
                           "]; it must be [", listed(shape.sizes, shape.dims), "]"));
}

TensorRef take(Framework& framework, const char* name, Object object, const InputShape& shape,
               DTypes dtypes, Access access) {
  if (object == nullptr) return {};
  const bool in_place = access == Access::kInPlace || access == Access::kWritten;
  const TensorRef tensor = framework.read(name, object, in_place);
  expect_shape(name, tensor, shape);
  expect_dtype(framework, name, tensor, dtypes);
  if (in_place && !tensor.contiguous()) {
    throw BadArgument(concat(name, " has strides (", listed(tensor.strides, tensor.dims),
                             "); make it contiguous"));
  }
  if (access == Access::kWritten) framework.mark_written(tensor);
  const bool as_it_is = access != Access::kRows || (tensor.contiguous() && tensor.aligned());
  return as_it_is ? tensor : framework.contiguous_copy(tensor);
}

TensorRef take_ids(Framework& framework, Object ids, const InputShape& shape, Access access) {
  const TensorRef tensor =
      take(framework, "the tensor of expert ids", ids, shape, kIdDTypes, access);
  if (tensor) kTopKLimit.check(tensor.shape[1]);
  return tensor;
}

TensorRef take_weights(Framework& framework, Object weights, const InputShape& shape,
                       Access access) {
  return take(framework, "the tensor of weights", weights, shape, kWeightDTypes, access);
}

const float* take_global_scale(Framework& framework, Object global_scale) {
  if (global_scale == nullptr) return nullptr;
  const char* const name = "the global scale";
  const TensorRef tensor = framework.read(name, global_scale, /*in_place=*/false);
  expect_dtype(framework, name, tensor, kWeightDTypes);
  const auto* sizes = tensor.shape.begin();
  expect(tensor.dims <= kMaxDims && std::count(sizes, sizes + tensor.dims, 0) == 0, name,
         " has shape [", listed(tensor.shape, tensor.dims), "]; pass one element");
  return tensor.as<float>();
}

}  // namespace shuttle::runtime
