#include "errors.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string_view>
#include <tuple>
#include <utility>

#include "gil.hpp"
#include "python.hpp"
#include "runtime/calls/checks.hpp"

namespace shuttle::binding {
namespace {

nb::object exception_type(const char* name) {
  return nb::module_::import_("shuttle_ep._error").attr(name);
}
nb::object error_type() { return exception_type("Error"); }
nb::module_ async_errors() { return nb::module_::import_("shuttle_ep._async_errors"); }

bool is_autograd_worker() {
  static thread_local const bool kIsWorker = [] {
    std::array<char, 16> name{};
    ::pthread_getname_np(::pthread_self(), name.data(), name.size());
    return std::string_view(name.data()).starts_with("pt_autograd");
  }();
  return kIsWorker;
}

/// In one of autograd's workers: the thread that its last call counted for.
unsigned long& acted_for() {
  static thread_local unsigned long thread = 0;
  return thread;
}

}  // namespace

nb::object to_python(const Error& error) {
  return error_type()(decoded(error.what()), runtime::name_of(error.code()), error.culprit());
}

bool is_shuttle_error(nb::handle exception) { return nb::isinstance(exception, error_type()); }

bool is_bad_argument(nb::handle exception) {
  return nb::isinstance(exception, exception_type("BadArgumentError"));
}

void raise_object(nb::handle exception) {
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

void withdraw_pending_error() {
  const nb::object type = error_type();
  for (PyThreadState* state = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
       state != nullptr; state = PyThreadState_Next(state)) {
    const bool gets_it = state == PyThreadState_Get() || state->thread_id == acted_for();
    if (gets_it && PyErr_GivenExceptionMatches(state->async_exc, type.ptr()) != 0)
      PyThreadState_SetAsyncExc(state->thread_id, nullptr);
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (PyErr_Occurred() != nullptr) return;
    withdraw_pending_error();
    PyErr_SetObject(error_type().ptr(), to_python(error).ptr());
  } catch (const Failure& error) {  // Of a function that needs no communicator.
    const Error reported(ErrorCode::kSystem, -1, concat("shuttle: ", error.what()));
    PyErr_SetObject(error_type().ptr(), to_python(reported).ptr());
  } catch (const runtime::BadArgument& error) {
    PyErr_SetObject(exception_type("BadArgumentError").ptr(), decoded(error.what()).ptr());
  }
}

void raise_again_if_ignored(const nb::callable& otherwise, nb::handle ignored) {
  const nb::object raiser = nb::getattr(ignored.attr("exc_value"), "_raiser", nb::none());
  if (raiser.is_none()) {
    otherwise(ignored);
  } else {
    PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), raiser.ptr());
  }
}

void flush_python_files() {
  const WithGil gil;
  async_errors().attr("flush_files")();
}

void Callers::note_told() {
  const std::scoped_lock lock(mutex_);
  any_told_ = current().told = true;
}

bool Callers::any_told() {
  const std::scoped_lock lock(mutex_);
  return any_told_;
}

void Callers::deliver(const Error& error, std::uint64_t launch) {
  const auto needs_it = [&](const Caller& one) { return one.launches >= launch && !one.told; };
  if (const std::scoped_lock lock(mutex_);
      launches_of_ended_ < launch && std::ranges::none_of(callers_, needs_it))
    return;

  const WithGil gil;
  const nb::object raiser = async_errors().attr("raiser_of")(to_python(error));
  const auto [main, idle] = nb::cast<std::tuple<unsigned long, std::vector<unsigned long>>>(
      async_errors().attr("main_and_idle_threads")());
  const auto raise_in = [&](Caller& one) {
    return std::exchange(one.told, true) || PyThreadState_SetAsyncExc(one.thread, raiser.ptr()) > 0;
  };
  const std::scoped_lock lock(mutex_);
  any_told_ = true;
  // A thread that has ended, or has no work, has passed its results on.
  bool handed_on = launches_of_ended_ >= launch;
  for (Caller& one : callers_) {
    if (!needs_it(one)) continue;
    handed_on |= one.alive.expired() || std::ranges::count(idle, one.thread) > 0 || !raise_in(one);
  }
  if (handed_on && !raise_in(find(main))) throw std::runtime_error("its threads have ended");
}

void Callers::note_launches(std::uint64_t launches) {
  const std::scoped_lock lock(mutex_);
  Caller& caller = current();
  caller.launches = launches;
  latest_ = caller.thread;
}

Callers::Caller& Callers::current() {
  if (is_autograd_worker() && latest_ != 0) return find(acted_for() = latest_);
  static thread_local const auto kAlive = std::make_shared<char>();
  Caller& caller = find(PyThread_get_thread_ident());
  if (!caller.alive.expired()) return caller;
  if (!caller.told) launches_of_ended_ = std::max(launches_of_ended_, caller.launches);
  return caller = {caller.thread, kAlive};
}

Callers::Caller& Callers::find(unsigned long thread) {
  const auto found = std::ranges::find(callers_, thread, &Caller::thread);
  return found != callers_.end() ? *found : callers_.emplace_back(Caller{thread});
}

}  // namespace shuttle::binding
