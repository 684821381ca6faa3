// Guards for the GIL that survive the end of the interpreter.
//
// Before 3.14, Python ends a daemon thread that asks for the GIL at that time by unwinding its
// stack. Out of a destructor that would abort the process, and past one it would free Python's
// objects without the GIL. So such a thread is parked instead.
#pragma once

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

namespace shuttle::binding {

template <typename Acquire>
auto acquire_or_park(Acquire acquire) {
  try {
    return acquire();
  } catch (const abi::__forced_unwind&) {
    while (true) ::pause();
  }
}

/// Calls a function that is written in Python, and so may hand the GIL over and ask for it again.
auto run_python(const auto& function, const auto&... arguments) {
  return acquire_or_park([&] { return function(arguments...); });
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    acquire_or_park([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

class WithGil {
 public:
  WithGil() = default;
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = acquire_or_park(PyGILState_Ensure);
};

}  // namespace shuttle::binding
