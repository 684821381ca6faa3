// Runs a call from Python: alone, or as a part of a larger one that Python has opened.
#pragma once

#include <optional>

#include "engine.hpp"

namespace shuttle::binding {

/// A context manager, for a call that has PyTorch's operations around Shuttle's. They share one
/// scope, and an exception in any of them refuses the whole call.
class OpenCall {
 public:
  OpenCall(Engine& engine, Activity activity, const LaunchOptions* options);

  Engine& engine() { return engine_; }
  CallScope& scope();
  /// `error` is None if there was none.
  void close(nb::handle error);

 private:
  Engine& engine_;
  nb::object owner_;  // The engine's Python object.
  Activity activity_;
  std::optional<CallScope> scope_;
};

/// Gives `body` a TensorCall and its scope.
template <typename Body>
auto run_in(Engine& engine, CallScope& scope, Body body) {
  return engine.launching([&](Communicator& open) {
    TorchTensors tensors(open, scope, engine.heap());
    try {
      return body(runtime::TensorCall{open, tensors, scope.launch()}, scope);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kInvalidArgument) engine.keep_until_release(tensors.take());
      throw;
    }
  });
}

/// `launch` is None, a Launch or an OpenCall.
template <typename Body>
auto run(Engine& engine, const Activity& activity, nb::handle launch, Body body) {
  const LaunchOptions* options = nullptr;
  if (!nb::try_cast(launch, options))
    return run_in(engine, nb::cast<OpenCall&>(launch).scope(), body);
  try {
    CallScope scope(engine.device(), options);
    try {
      return run_in(engine, scope, body);
    } catch (const std::exception&) {
      scope.join();
      throw;
    }
  } catch (const std::exception&) {
    engine.refuse_current_exception(activity);
  }
}

void bind_open_call(nb::module_& module, nb::class_<Engine>& engine);

}  // namespace shuttle::binding
