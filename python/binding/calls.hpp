#pragma once

#include "engine.hpp"

namespace shuttle::binding {

/// The engine's method for each operation, and what describes their results to a compiler.
void bind_calls(nb::module_& module, nb::class_<Engine>& engine);

}  // namespace shuttle::binding
