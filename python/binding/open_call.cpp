#include "open_call.hpp"

#include <stdexcept>
#include <utility>

#include "arguments.hpp"
#include "results.hpp"
#include "runtime/calls/inputs.hpp"
#include "torch.hpp"

namespace shuttle::binding {
namespace {

using runtime::TensorCall;

nb::object take(OpenCall& call, const char* name, nb::handle tensor, const nb::tuple& shape,
                const nb::tuple& dtypes) {
  runtime::InputShape sizes{};
  for (const nb::handle size : shape) sizes.sizes.at(sizes.dims++) = nb::cast<std::int64_t>(size);
  runtime::DTypes allowed{};
  for (const nb::handle dtype : dtypes) allowed.add(torch().dtype_of(dtype));
  return run_in(call.engine(), call.scope(), [&](const TensorCall& tensors, CallScope& /*scope*/) {
    return nb::borrow(
        object_of(runtime::take(tensors.framework, name, tensor.ptr(), sizes, allowed)));
  });
}

/// A row-major matrix.
nb::object empty(OpenCall& call, const nb::tuple& shape, nb::object dtype) {
  return call.scope().empty({shape, nb::make_tuple(shape[1], 1), std::move(dtype)});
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
      .def("empty", empty, nb::arg("shape"), nb::arg("dtype"))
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
