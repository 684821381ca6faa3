#include "call_scope.hpp"

#include <bit>
#include <cstdint>
#include <utility>

#include "arguments.hpp"
#include "gil.hpp"
#include "torch.hpp"

namespace shuttle::binding {

Stream Device::current_stream() const {
  if (!is_gpu()) return nullptr;
  return std::bit_cast<Stream>(nb::cast<std::uintptr_t>(torch().current_stream_address(index)));
}

CallScope::CallScope(const Device& device, const LaunchOptions* options) : device_(device) {
  if (options != nullptr && !options->sms.is_none())
    launch_.sms = number<int>(runtime::kSmsLimit, options->sms);
  if (!device.is_gpu()) return;

  if (nb::cast<int>(torch().current_device()) != device.index) {
    device_switch_.function = torch().restore_device;
    device_switch_.arguments = nb::make_tuple(torch().exchange_device(device.index));
  }
  launch_.stream = device.current_stream();
  if (options == nullptr) return;

  if (!options->after.is_none()) start_after(options->after);
  launch_.wait = truth(options->wait);
  const bool switches = launch_.after != nullptr || truth(options->allocate_on_comm_stream);
  overlapped_ = switches || !launch_.wait;
  if (overlapped_) caller();
  if (!switches) return;

  // Copies of inputs will be queued on the communication stream, and only a call with an event is
  // sure to run there too.
  if (launch_.after == nullptr) start_after(run_python(caller_.attr("record_event"_name)));
  // Before anything is allocated or copied there. It also joins a graph's capture.
  const nb::handle stream = device.comm_stream;
  run_python(stream.attr("wait_event"_name), after_);
  stream_switch_.function = torch().set_stream;
  stream_switch_.arguments = torch().current_stream_key(device.index);
  torch().set_stream(stream.attr("stream_id"_name), stream.attr("device_index"_name),
                     stream.attr("device_type"_name));
}

void CallScope::start_after(nb::object event) {
  if (!nb::isinstance(event, torch().event_type))
    throw BadArgument(concat("after is a ", type_name_of(event), "; pass a torch.cuda.Event"));
  // It is null if the event was never recorded.
  launch_.after = std::bit_cast<Event>(nb::cast<std::uintptr_t>(event.attr("cuda_event"_name)));
  after_ = std::move(event);
}

CallScope::Undo::~Undo() {
  if (!arguments.is_valid()) return;
  const nb::error_scope pending;  // Such as a signal handler's.
  if (!nb::steal(PyObject_CallObject(function.ptr(), arguments.ptr())).is_valid())
    PyErr_WriteUnraisable(function.ptr());
}

nb::handle CallScope::caller() {
  if (caller_.is_valid()) return caller_;
  const nb::object key = torch().current_stream_key(device_.index);
  if (!device_.streams.contains(key)) {
    device_.streams[key] =
        torch().stream_type(nb::arg("stream_id") = key[0], nb::arg("device_index") = key[1],
                            nb::arg("device_type") = key[2]);
  }
  return caller_ = device_.streams[key];
}

nb::object CallScope::empty(const TensorSpec& spec) {
  const nb::handle make = device_.is_gpu() ? torch().empty_on_gpu : torch().empty_on_cpu;
  nb::object tensor = make(spec.shape, spec.strides, spec.dtype);
  keep_result(tensor, /*in_heap=*/false);
  return tensor;
}

void CallScope::keep(nb::handle tensor) const {
  // A call that is waited for may run on the caller's stream, which in any case follows it.
  if (overlapped_) tensor.attr("record_stream"_name)(launch_.wait ? caller_ : device_.comm_stream);
}

void CallScope::keep_foreign(nb::handle tensor) {
  if (device_.is_gpu()) tensor.attr("record_stream"_name)(caller());
}

void CallScope::keep_result(nb::handle tensor, bool in_heap) {
  if (!device_.is_gpu()) return;
  // The heap's blocks belong to neither stream, and others to the current one.
  const bool switched = stream_switch_.arguments.is_valid();
  if (in_heap || switched) tensor.attr("record_stream"_name)(caller());
  if (!launch_.wait && (in_heap || !switched)) keep(tensor);
}

nb::object CallScope::done() const {
  return launch_.wait ? nb::none() : run_python(device_.comm_stream.attr("record_event"_name));
}

void CallScope::join() const {
  if (!overlapped_) return;
  const nb::error_scope pending;
  run_python(caller_.attr("wait_stream"_name), device_.comm_stream);
}

}  // namespace shuttle::binding
