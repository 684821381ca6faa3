// How an Error reaches Python: from the call that throws it or, on a GPU, in the thread whose call
// failed after it had returned.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <vector>

#include "shuttle/error.hpp"

namespace shuttle::binding {

/// For `nanobind::register_exception_translator`.
void translate(const std::exception_ptr& thrown, void* payload);

nanobind::object to_python(const Error& error);
bool is_shuttle_error(nanobind::handle exception);
bool is_bad_argument(nanobind::handle exception);
[[noreturn]] void raise_object(nanobind::handle exception);

/// A thread that waited in a call, or for a backward pass, has had the failure made pending
/// meanwhile. It is getting it from the call now, and a second one would strike in its handler.
void withdraw_pending_error();

/// For `sys.unraisablehook`: makes an error from `Callers::deliver` pending again.
void raise_again_if_ignored(const nanobind::callable& otherwise, nanobind::handle ignored);

/// For `Options::before_exit`.
void flush_python_files();

/// The threads that have made a communicator's calls, and which of them know of its failure. A call
/// that autograd's worker makes counts for the last other thread, which is waiting for the backward
/// pass. Any thread may use this, with the GIL or without.
class Callers {
 public:
  /// Around a call. `launches` is the communicator's count after it.
  void enter() { note_launches(UINT64_MAX); }
  void leave(std::uint64_t launches) { note_launches(launches); }

  /// The current thread is getting the failure, or another exception.
  void note_told();
  [[nodiscard]] bool any_told();

  /// For `Options::on_fault`: makes `error` pending in each thread that may hold results of that
  /// launch or a later one, unless it knows already.
  void deliver(const Error& error, std::uint64_t launch);

 private:
  struct Caller {
    unsigned long thread;  // As Python names it. A later thread may get the same name.
    std::weak_ptr<void> alive{};
    std::uint64_t launches = 0;
    bool told = false;
  };

  void note_launches(std::uint64_t launches);
  Caller& current();
  Caller& find(unsigned long thread);

  std::mutex mutex_;  // No Python code runs under it, so whoever holds it needs no GIL to go on.
  std::vector<Caller> callers_;
  unsigned long latest_ = 0;
  std::uint64_t launches_of_ended_ = 0;  // Of those that have left `callers_` untold.
  bool any_told_ = false;
};

}  // namespace shuttle::binding
