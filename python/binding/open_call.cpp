#include "open_call.hpp"

#include <stdexcept>
#include <utility>

#include "arguments.hpp"
#include "backend/cpu/sum.hpp"
#include "backend/cuda/add_parts.hpp"
#include "results.hpp"
#include "runtime/calls/inputs.hpp"
#include "runtime/calls/outputs.hpp"
#include "torch.hpp"

namespace shuttle::binding {
namespace {

using runtime::TensorCall;

/// Gives the tensor that `body` finds.
template <typename Body>
nb::object tensor_from(OpenCall& call, Body body) {
  return run_in(call.engine(), call.scope(), [&](const TensorCall& tensors, CallScope& /*scope*/) {
    return nb::borrow(object_of(body(tensors.framework)));
  });
}

nb::object take(OpenCall& call, const char* name, nb::handle tensor, const nb::tuple& shape,
                const nb::tuple& dtypes) {
  runtime::InputShape sizes{};
  for (const nb::handle size : shape) sizes.sizes.at(sizes.dims++) = nb::cast<std::int64_t>(size);
  runtime::DTypes allowed{};
  for (const nb::handle dtype : dtypes) allowed.add(torch().dtype_of(dtype));
  return tensor_from(call, [&](runtime::Framework& framework) {
    return runtime::take(framework, name, tensor.ptr(), sizes, allowed);
  });
}

nb::object take_expert_rows(OpenCall& call, nb::handle x, nb::handle handle) {
  return tensor_from(call, [&](runtime::Framework& framework) {
    return runtime::take_expert_rows(framework, x.ptr(), read_handle(handle));
  });
}

nb::list take_biases(OpenCall& call, nb::handle bias, std::int64_t tokens, nb::handle x) {
  return run_in(call.engine(), call.scope(), [&](const TensorCall& tensors, CallScope& /*scope*/) {
    const TensorRef like = tensors.framework.read("x", x.ptr(), /*in_place=*/true);
    nb::list biases;
    for (const TensorRef& one :
         runtime::take_biases(tensors.framework, biases_of(bias), tokens, like))
      biases.append(object_of(one));
    return biases;
  });
}

/// By default a matrix is row-major.
nb::object empty(OpenCall& call, const nb::tuple& shape, nb::handle dtype, nb::object strides) {
  if (strides.is_none()) strides = nb::make_tuple(shape[1], 1);
  CallScope& scope = call.scope();
  const nb::handle make = scope.device().is_gpu() ? torch().empty_on_gpu : torch().empty_on_cpu;
  nb::object tensor = make(shape, strides, dtype);
  scope.keep_result(tensor, /*in_heap=*/false);
  return tensor;
}

/// `parts` has the same number of rows for each token, and the biases are from `take_biases`.
nb::object add_parts(OpenCall& call, nb::handle parts, nb::handle bias, std::int64_t tokens) {
  const Device& device = call.scope().device();
  return run_in(call.engine(), call.scope(), [&](const TensorCall& tensors, CallScope& /*scope*/) {
    runtime::Framework& framework = tensors.framework;
    const TensorRef rows = framework.read("x", parts.ptr(), /*in_place=*/true);
    const auto biases = runtime::take_biases(framework, biases_of(bias), tokens, rows);
    const TensorRef sums = runtime::allocate(framework, runtime::outputs::kSums,
                                             {.tokens = tokens, .hidden = rows.shape[1]}, rows);
    if (tokens == 0) return nb::borrow(object_of(sums));
    const protocol::throughput::Parts job{
        rows.type(),
        tokens,
        rows.shape[1] * rows.item_bytes,
        static_cast<int>(rows.shape[0] / tokens),
        {biases[0].as<const std::byte>(), biases[1].as<const std::byte>()},
        rows.as<const std::byte>(),
        sums.as<std::byte>()};
    const Stream stream = device.current_stream();
    tensors.unlocked(
        [&] { device.is_gpu() ? cuda_backend::add_parts(job, stream) : cpu::add_parts(job); });
    return nb::borrow(object_of(sums));
  });
}

}  // namespace

OpenCall::OpenCall(Engine& engine, Activity activity, const LaunchOptions* options)
    : engine_(engine), owner_(nb::find(engine)), activity_(std::move(activity)) {
  try {
    scope_.emplace(engine.device(), options);
  } catch (const std::exception&) {
    engine.refuse_current_exception(activity_);
  }
}

CallScope& OpenCall::scope() {
  if (!scope_) throw std::logic_error("the call has ended");
  return *scope_;
}

void OpenCall::close(nb::handle error) {
  {
    struct End {
      std::optional<CallScope>& scope;
      ~End() { scope.reset(); }
    };
    const End end{scope_};
    if (!error.is_none()) scope().join();
  }
  if (!nb::isinstance(error, PyExc_Exception)) return;
  const nb::object refusal = engine_.refusal(activity_, error);
  if (!refusal.is(error)) raise_object(refusal);
}

void bind_open_call(nb::module_& module, nb::class_<Engine>& engine) {
  nb::class_<OpenCall>(module, "OpenCall")
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [](OpenCall& self, const nb::args& error) { self.close(error[1]); })
      .def("take", take, nb::arg("name"), any("tensor"), nb::arg("shape"), nb::arg("dtypes"))
      .def("take_expert_rows", take_expert_rows, any("x"), any("handle"))
      .def("take_biases", take_biases, any("bias"), nb::arg("tokens"), nb::arg("x"))
      .def("empty", empty, nb::arg("shape"), nb::arg("dtype"), optional("strides"))
      .def("add_parts", add_parts)
      .def("keep",
           [](OpenCall& self, const nb::args& tensors) {
             for (const nb::handle tensor : tensors) self.scope().keep(tensor);
           })
      .def("done", [](OpenCall& self) { return self.scope().done(); });
  engine.def(
      "open",
      [](Engine& self, const Activity& activity, const LaunchOptions* launch) {
        return new OpenCall(self, activity, launch);
      },
      nb::arg("activity"), optional("launch"), nb::rv_policy::take_ownership);
}

}  // namespace shuttle::binding
