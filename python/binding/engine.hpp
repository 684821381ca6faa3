// A communicator as Python holds it: its life, and how a call on it ends in an error.
#pragma once

#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "call_scope.hpp"
#include "errors.hpp"
#include "hook.hpp"
#include "runtime/calls/refusal.hpp"
#include "runtime/calls/row_guess.hpp"
#include "torch_tensors.hpp"

namespace shuttle::binding {

using runtime::Activity;

/// Its methods need the GIL, and release it while they wait.
class Engine {
 public:
  /// `stream` is None on the CPU.
  Engine(int rank, int ranks, const nb::callable& gather, Options options, nb::object device,
         nb::object stream);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { release(); }

  void release();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const Device& device() const { return device_; }
  TorchHeap& heap() { return heap_; }
  std::deque<Receive>& dropped() { return dropped_; }
  /// For the tensors of the first call that fails. Its wait may end just as the interpreter does,
  /// and PyTorch aborts the process if a daemon thread frees a tensor then.
  void keep_until_release(std::vector<nb::object> tensors) {
    if (communicator_ && failed_tensors_.empty()) failed_tensors_ = std::move(tensors);
  }
  /// Null where a dispatch gains nothing by launching before its counts are known.
  runtime::RowGuess* row_guess() { return guesses_rows ? &row_guess_ : nullptr; }

  /// A call holds its own reference, so that another thread's `release` cannot pull it away.
  class Reference {
   public:
    explicit Reference(const Engine& engine);
    Reference(const Reference&) = delete;
    Reference& operator=(const Reference&) = delete;
    ~Reference();

    Communicator& operator*() const { return *communicator_; }
    Communicator* operator->() const { return communicator_.get(); }

   private:
    const Engine& engine_;
    std::shared_ptr<Communicator> communicator_;
  };
  [[nodiscard]] Reference get() const { return Reference(*this); }
  /// The communication stream, for a caller who may queue work on it.
  [[nodiscard]] nb::object shared_stream() const;
  bool adopt_pool(nb::tuple pool, nb::tuple owner, std::int64_t bytes);

  /// Runs `action` on it. If that throws, the failure goes first: the thread then counts as told.
  template <typename Action>
  [[nodiscard]] auto use(Action action) const {
    const Reference open = get();
    try {
      return action(*open);
    } catch (const Error&) {
      if (!open->inherited()) raise_failure(*open);
      throw;
    }
  }

  /// The same for an `action` that launches. The thread is on record before it can have any result.
  template <typename Action>
  [[nodiscard]] auto launching(Action action) const {
    return use([&](Communicator& open) {
      struct Launching {
        Callers& callers;
        const Communicator& communicator;
        ~Launching() { callers.leave(communicator.launches()); }
      };
      if (!device_.is_gpu() || open.inherited()) return action(open);
      callers_->enter();
      const Launching launching{*callers_, open};
      return action(open);
    });
  }

  /// What to raise for `problem`, a text or an exception, which keeps this rank from `activity`.
  /// Peers that count on that are told.
  [[nodiscard]] nb::object refusal(const Activity& activity, nb::handle problem) const;
  /// Raises that for the exception being handled.
  [[noreturn]] void refuse_current_exception(const Activity& activity) const;

  /// It also reaches a call that another thread was making when this was released. Unless the
  /// failure is `known`, this thread gets it too: the abort may come from a signal handler.
  void abort(bool known) const;
  [[nodiscard]] bool failure_known() const { return callers_->any_told(); }

  bool guesses_rows;

 private:
  void raise_failure(const Communicator& open) const;
  [[nodiscard]] Error closed() const;

  int rank_;
  Device device_;
  TorchHeap heap_;
  runtime::RowGuess row_guess_;
  std::deque<Receive> dropped_;
  std::vector<nb::object> failed_tensors_;
  std::shared_ptr<Callers> callers_ = std::make_shared<Callers>();
  std::shared_ptr<Communicator> communicator_;
  std::weak_ptr<Communicator> in_use_;
};

nb::class_<Engine> bind_engine(nb::module_& module);

}  // namespace shuttle::binding
