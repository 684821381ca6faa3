// The handles and results of _results.py, to and from C++. They are dataclasses and not native
// classes, since PyTorch's compiler must be able to trace the making of one.
#pragma once

#include "python.hpp"
#include "runtime/calls/low_latency.hpp"
#include "runtime/calls/throughput.hpp"

namespace shuttle::binding {

/// The tensors stay the handle's.
runtime::TensorHandle read_handle(nb::handle handle);
runtime::LowLatencyTensorHandle read_low_latency_handle(nb::handle handle);
/// Throws unless it is a `shuttle_ep.Gate`.
void expect_gate(nb::handle gate);

// `done` is the event to wait for, and `hook` the receive that is left. Either may be None.
nb::object make_result(const runtime::LayoutResult& result, nb::handle done);
nb::object make_result(const runtime::DispatchResult& result, nb::handle done);
nb::object make_result(const runtime::ReceivedRows& rows, nb::handle handle, nb::handle done);
nb::object make_result(const runtime::CombineResult& result, nb::handle done);
nb::object make_result(const runtime::LowLatencyDispatchResult& result, nb::handle done,
                       nb::handle hook);
nb::object make_result(const runtime::LowLatencyCombineResult& result, nb::handle done,
                       nb::handle hook);

}  // namespace shuttle::binding
