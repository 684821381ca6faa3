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
#include "runtime/messages.hpp"

namespace nb = nanobind;

namespace shuttle::binding {
namespace {

nb::object error_type() { return nb::module_::import_("shuttle_ep._error").attr("Error"); }
nb::module_ async_errors() { return nb::module_::import_("shuttle_ep._async_errors"); }

nb::object to_python(const Error& error) {
  // The text may quote the environment or a peer, which need not be UTF-8.
  const nb::object text = nb::bytes(error.what()).attr("decode")("utf-8", "replace");
  return error_type()(text, runtime::name_of(error.code()), error.culprit());
}

bool is_autograd_worker() {
  static thread_local const bool kIsWorker = [] {
    std::array<char, 16> name{};
    ::pthread_getname_np(::pthread_self(), name.data(), name.size());
    return std::string_view(name.data()).starts_with("pt_autograd");
  }();
  return kIsWorker;
}

/// A thread that waited in a call has had the failure made pending meanwhile. It is getting it from
/// the call now, and a second one would strike in its handler.
void withdraw_pending_error() {
  PyObject* pending = std::exchange(PyThreadState_Get()->async_exc, nullptr);
  if (pending == nullptr) return;
  if (PyErr_GivenExceptionMatches(pending, error_type().ptr()) == 0)
    PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), pending);
  Py_DECREF(pending);
}

}  // namespace

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (PyErr_Occurred() != nullptr) return;
    withdraw_pending_error();
    PyErr_SetObject(error_type().ptr(), to_python(error).ptr());
  }
}

void flush_python_files() {
  const WithGil gil;
  async_errors().attr("flush_files")();
}

void Callers::note_told() {
  const std::scoped_lock lock(mutex_);
  current().told = true;
}

bool Callers::any_told() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(callers_, &Caller::told);
}

void Callers::deliver(const Error& error, std::uint64_t launch) {
  const auto needs_it = [&](const Caller& one) { return one.launches >= launch && !one.told; };
  if (const std::scoped_lock lock(mutex_); std::ranges::none_of(callers_, needs_it)) return;

  const WithGil gil;
  const nb::object raiser = async_errors().attr("raiser_of")(to_python(error));
  const auto [main, idle] = nb::cast<std::tuple<unsigned long, std::vector<unsigned long>>>(
      async_errors().attr("main_and_idle_threads")());
  const auto raise_in = [&](Caller& one) {
    return std::exchange(one.told, true) || PyThreadState_SetAsyncExc(one.thread, raiser.ptr()) > 0;
  };
  const std::scoped_lock lock(mutex_);
  bool handed_on = false;  // A thread that has ended, or has no work, has passed its results on.
  for (Caller& one : callers_) {
    if (needs_it(one)) handed_on |= std::ranges::count(idle, one.thread) > 0 || !raise_in(one);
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
  return find(is_autograd_worker() && latest_ != 0 ? latest_ : PyThread_get_thread_ident());
}

Callers::Caller& Callers::find(unsigned long thread) {
  const auto found = std::ranges::find(callers_, thread, &Caller::thread);
  return found != callers_.end() ? *found : callers_.emplace_back(Caller{thread});
}

}  // namespace shuttle::binding
