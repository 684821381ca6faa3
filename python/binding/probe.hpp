// The part of the module that `shuttle-ep doctor` asks.
#pragma once

#include <nanobind/nanobind.h>

namespace shuttle::binding {

void bind_probe(nanobind::module_& module);

}  // namespace shuttle::binding
