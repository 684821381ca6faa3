#pragma once

#include "engine.hpp"

namespace shuttle::binding {

/// Adds a balance plan and its two transfers to the engine, and `balanced_rows` to the module.
void bind_balance(nb::module_& module, nb::class_<Engine>& engine);

}  // namespace shuttle::binding
