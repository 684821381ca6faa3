#include "engine.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <functional>
#include <utility>

#include "all_gather.hpp"
#include "arguments.hpp"

namespace shuttle::binding {
namespace {

/// Returns whether one raised. Its exception stays set, and takes the place of the call's own.
bool run_signal_handlers() {
  if (::gettid() != ::getpid()) return false;  // Python runs them on the main thread only.
  const WithGil gil;
  return PyErr_CheckSignals() != 0;
}

/// The last reference waits for the communicator's threads, which may be waiting for the GIL.
void drop(std::shared_ptr<Communicator> communicator) {
  const WithoutGil no_gil;
  communicator.reset();
}

/// Binds a method that may wait.
template <auto kMethod>
auto waiting(const Engine& engine) {
  return engine.use([](Communicator& open) {
    const WithoutGil no_gil;
    return std::invoke(kMethod, open);
  });
}

template <auto kMethod>
auto query(const Engine& engine) {
  return std::invoke(kMethod, *engine.get());
}

/// A vector, or None if it does not fit.
nb::object allocate_in_heap(Engine& engine, std::int64_t elements, nb::object dtype) {
  return engine.use([&](Communicator& open) {
    open.check();  // A failure retires the heap.
    CallScope scope(engine.device(), nullptr);
    const auto bytes = elements * nb::cast<std::int64_t>(dtype.attr("itemsize"));
    const nb::object tensor = engine.heap().allocate(
        open, scope, {nb::make_tuple(elements), nb::make_tuple(1), dtype}, bytes);
    return tensor.is_valid() ? tensor : nb::none();
  });
}

nb::bytes dump(const Engine& engine) {
  const auto open = engine.get();
  const std::string text = (WithoutGil(), open->dump());
  return nb::bytes(text.data(), text.size());
}

const char* link_name(const Engine& engine) {
  constexpr std::array kNames{"peer", "fabric", "host"};  // By NodeLink.
  return kNames.at(static_cast<std::size_t>(engine.get()->link()));
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  for (const Receive& receive : nb::inst_ptr<Engine>(self)->dropped()) {
    if (const int stop = receive.traverse(visit, arg); stop != 0) return stop;
  }
  return 0;
}

}  // namespace

Engine::Engine(int rank, int ranks, const nb::callable& gather, Options options, nb::object device,
               nb::object stream)
    : guesses_rows(!stream.is_none()), rank_(rank), device_{std::move(device), std::move(stream)} {
  options.backend = Backend::kCpu;
  if (!device_.comm_stream.is_none()) {
    device_.index = nb::cast<int>(device_.torch_device.attr("index"));
    options.backend = Backend::kCuda;
    options.exclusive_stream = true;
    options.stream =
        std::bit_cast<Stream>(nb::cast<std::uintptr_t>(device_.comm_stream.attr("cuda_stream")));
  }
  options.interrupted = run_signal_handlers;
  options.on_fault = [callers = callers_](const Error& error, std::uint64_t launch) {
    callers->deliver(error, launch);
  };
  options.before_exit = flush_python_files;
  const WithoutGil no_gil;
  in_use_ = communicator_ =
      std::make_shared<Communicator>(rank, ranks, all_gather_of(gather), options);
}

void Engine::release() {
  heap_.close();
  drop(std::move(communicator_));
  std::exchange(dropped_, {});  // Freeing a tensor can run any code, even a hook's destructor.
  std::exchange(failed_tensors_, {});
}

Engine::Reference::Reference(const Engine& engine)
    : engine_(engine), communicator_(engine.communicator_) {
  if (!communicator_) throw engine.closed();
}

Engine::Reference::~Reference() {
  if (!engine_.communicator_) drop(std::move(communicator_));
}

nb::object Engine::shared_stream() const {
  if (communicator_) std::ignore = communicator_->stream();
  return device_.comm_stream;
}

bool Engine::adopt_pool(nb::tuple pool, nb::tuple owner, std::int64_t bytes) {
  return heap_.adopt_pool(communicator_, device_.index, std::move(pool), std::move(owner), bytes);
}

nb::object Engine::refusal(const Activity& activity, nb::handle problem) const {
  if (!communicator_) return to_python(closed());
  if (is_shuttle_error(problem)) return nb::borrow(problem);  // Peers have been told of those.
  const bool bad_argument = nb::isinstance<nb::str>(problem) || is_bad_argument(problem);
  const std::string reason = (bad_argument ? "" : type_name_of(problem) + ": ") + text_of(problem);
  const Stream stream = get()->inherited() ? nullptr : device_.current_stream();
  try {
    const Error error = use([&](Communicator& open) {
      const WithoutGil no_gil;
      return runtime::refuse(open, activity, reason, stream);
    });
    return bad_argument ? to_python(error) : nb::borrow(problem);
  } catch (const Error& failure) {
    if (PyErr_Occurred() != nullptr) throw;  // That of a signal handler.
    withdraw_pending_error();
    return to_python(failure);
  }
}

void Engine::refuse_current_exception(const Activity& activity) const {
  nb::object problem;
  try {
    throw;
  } catch (const Error&) {
    throw;
  } catch (const BadArgument& error) {
    problem = decoded(error.what());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    problem = nb::borrow(error.value());
  } catch (const std::exception& error) {
    problem = nb::handle(PyExc_RuntimeError)(decoded(error.what()));
  }
  raise_object(refusal(activity, problem));
}

void Engine::abort(bool known) const {
  std::shared_ptr<Communicator> open = in_use_.lock();
  if (!open) return;
  if (!open->inherited()) {
    if (known) callers_->note_told();
    open->abort();
  }
  if (!communicator_) drop(std::move(open));
}

void Engine::raise_failure(const Communicator& open) const {
  try {
    open.check();
  } catch (const Error&) {
    callers_->note_told();
    throw;
  }
}

Error Engine::closed() const {
  return {ErrorCode::kInvalidArgument, rank_,
          concat("shuttle: rank ", rank_, ": the communicator is closed; make a new one")};
}

nb::class_<Engine> bind_engine(nb::module_& module) {
  static const std::array<PyType_Slot, 2> kSlots{
      {{Py_tp_traverse, reinterpret_cast<void*>(&traverse)}, {0, nullptr}}};
  nb::class_<Engine> engine(module, "Engine", nb::type_slots(kSlots.data()));
  return engine
      .def(nb::init<int, int, const nb::callable&, Options, nb::object, nb::object>(),
           nb::arg("rank"), nb::arg("ranks"), nb::arg("all_gather"), nb::arg("options"),
           nb::arg("device"), any("stream"))
      .def("release", &Engine::release)
      .def("abort", &Engine::abort, nb::arg("known") = false)
      .def("failure_known", &Engine::failure_known)
      .def("refusal", &Engine::refusal)
      .def("dump", dump)
      .def("wait_for_calls", waiting<&Communicator::wait_for_calls>)
      .def("synchronize", waiting<&Communicator::synchronize>)
      .def("bytes_between_ranks", waiting<&Communicator::bytes_between_ranks>)
      .def("bytes_between_nodes", waiting<&Communicator::bytes_between_nodes>)
      .def("shared_stream", &Engine::shared_stream)
      .def("inherited", query<&Communicator::inherited>)
      .def("node_size", query<&Communicator::ranks_per_node>)
      .def("link", link_name)
      .def("heap_bytes", query<&Communicator::heap_bytes>)
      .def("reserved_bytes", query<&Communicator::reserved_bytes>)
      .def_rw("guesses_rows", &Engine::guesses_rows)
      .def("adopt_pool", &Engine::adopt_pool)
      .def("defer_pool",
           [](Engine& self, nb::callable make) { self.heap().defer_pool(std::move(make)); })
      .def("use_host_heap", [](Engine& self) { self.heap().use_host_memory(); })
      .def("allocate_in_heap", allocate_in_heap)
      .def("in_heap", [](const Engine& self, std::uintptr_t data, std::size_t bytes) {
        return self.get()->in_heap(std::bit_cast<const void*>(data), bytes);
      });
}

}  // namespace shuttle::binding
