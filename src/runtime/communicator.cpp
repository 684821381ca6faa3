#include "shuttle/communicator.hpp"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <thread>
#include <utility>

#include "cuda/range.hpp"
#include "protocol/platform.hpp"
#include "runtime/call_lock.hpp"
#include "runtime/connection.hpp"
#include "runtime/dump.hpp"
#include "runtime/heap.hpp"
#include "runtime/in_flight.hpp"
#include "runtime/low_latency_tasks.hpp"
#include "runtime/messages.hpp"
#include "runtime/settings.hpp"
#include "runtime/tasks.hpp"
#include "runtime/traffic.hpp"
#include "runtime/watchdog.hpp"

namespace shuttle {

using runtime::BadArgument;
using runtime::message;

class Communicator::Impl {
 public:
  Impl(runtime::Connection connection, const std::function<bool()>& interrupted)
      : backend_(connection.settings.backend),
        executor_(std::move(connection.executor)),
        heap_(std::make_shared<runtime::Heap>(connection.heap)),
        context_(connection.context),
        watchdog_(*connection.watchdog),
        most_blocks_(connection.most_blocks),
        reserved_bytes_(connection.reserved_bytes),
        look_up_([this, interrupted] {
          if (interrupted && !aborted() && interrupted()) abort();
        }) {}

  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    executor_->drain();
    runtime::finish_traffic(context_, *executor_, in_flight_.any() && !failed());
    if (failed()) watchdog_.hang_up();
    watchdog_.save_failure();
    const auto error = reported_ || aborted() ? std::nullopt : runtime::failure_of(context_);
    if (error)
      std::ignore = std::fprintf(stderr, "%s\n", error->what());  // The last chance to say it.
  }

  [[nodiscard]] const protocol::Context& context() const { return context_; }
  [[nodiscard]] Backend backend() const { return backend_; }
  [[nodiscard]] backend::Executor& executor() const { return *executor_; }
  [[nodiscard]] runtime::Heap& heap() const { return *heap_; }

  [[nodiscard]] std::size_t reserved_bytes() const { return reserved_bytes_; }

  [[nodiscard]] bool failed() const { return context_.mailbox->failed_or_aborted(); }

  void abort() const noexcept { context_.mailbox->aborted.write(1); }

  [[nodiscard]] std::string dump() const {
    // A failure leaves a copy from its own time.
    if (!context_.mailbox->failed.reached(1))
      translate("dump", [&] { executor_->copy_journal(context_); });
    return watchdog_.dump();
  }

  void check() const {
    const auto error = runtime::failure_of(context_);
    if (!error) return;
    reported_ = true;
    watchdog_.save_failure();  // The caller may not let the process live until the next tick.
    throw Error(*error);
  }

  /// Runs `action`, turning what the lower layers throw into the public error.
  template <typename Action>
  auto translate(const char* activity, Action action) const -> decltype(action()) {
    const int rank = context_.rank;
    const gpu::Range range(activity);
    const protocol::Interruptible interruptible(look_up_);
    try {
      return action();
    } catch (const BadArgument& error) {
      throw Error(ErrorCode::kInvalidArgument, rank, message(rank, activity, error.what()));
    } catch (const Failure& error) {
      throw Error(ErrorCode::kSystem, rank, message(rank, activity, error.what()));
    }
  }

  void synchronize() const {
    translate("synchronize", [&] {
      // An aborted rank's kernels end by themselves, but may be queued behind any other work.
      await([&] { return aborted() || executor_->idle(); });
      if (!aborted()) executor_->synchronize();
    });
    check();
  }

  /// The same, for a call that peers count on: if its arguments are bad, they are told.
  template <typename Action>
  auto call(const char* activity, const Launch& launch, Action action) {
    const std::scoped_lock lock(calls_);
    check();
    return translate(activity, [&] {
      try {
        return action();
      } catch (const BadArgument& error) {
        refuse(error.what(), launch);
        throw;
      }
    });
  }

  void start(const backend::Task& task, const Launch& launch) {
    expect_sms(launch);
    const bool low_latency = std::visit(
        []<typename Args>(const Args&) {
          return std::is_base_of_v<protocol::low_latency::Exchange, Args>;
        },
        task);
    const int wanted = launch.sms == 0 ? executor_->default_blocks(low_latency) : launch.sms;
    executor_->run(
        context_, task,
        {launch.stream, launch.after, launch.done, launch.wait, std::min(wanted, most_blocks_)});
  }

  void run(const backend::Task& task, const Launch& launch) {
    start(task, launch);
    // On a GPU a fault is not yet known, so that looking now would only make errors come at random.
    if (backend() == Backend::kCpu) check();
  }

  /// The caller gets an exception and not a result, so its stream must wait whatever it asked for.
  void refuse(std::string_view reason, const Launch& launch) {
    run(protocol::RefuseArgs{runtime::to_reason(reason)}, {.stream = launch.stream, .sms = 1});
  }

  Handle plan(const Routing& routing, void* memory, const Launch& launch) {
    protocol::PlanArgs args = runtime::plan_task(context_, routing, memory);
    if (!routing.max_rows) {
      if (executor_->capturing(launch.stream)) {
        throw BadArgument(
            "a CUDA graph cannot wait for counts on the host; give the rows of a "
            "worst-case output as max_rows (num_worst_tokens)");
      }
      args.ticket = ++tickets_;
    }
    run(args, launch);
    planned_ids_ = args.ids.ids.data;

    Handle handle{.memory = memory,
                  .tokens = routing.tokens,
                  .experts = routing.experts,
                  .topk = args.routes.topk,
                  .order = routing.order,
                  .alignment = routing.alignment,
                  .rows = routing.max_rows.value_or(0),
                  .local_experts = args.routes.placement.count(context_.rank),
                  .counts = args.routes.counts,
                  .source_ends = args.routes.source_ends};
    if (args.ticket != 0) {
      awaited_ = memory;
      if (!routing.defer_counts) await_counts(handle);
    }
    return handle;
  }

  /// Ids that no plan has just seen are checked first. A fault found while rows move would come too
  /// late: peers could write over the outputs after they had been poisoned.
  void dispatch(const protocol::DispatchArgs& args, const Launch& launch) {
    const void* planned = std::exchange(planned_ids_, nullptr);
    if (args.ids.data != nullptr && args.ids.data != planned) {
      const protocol::CheckedIds ids{args.ids, args.routes.tokens, args.record.topk,
                                     args.routes.placement};
      start(protocol::LayoutArgs{ids, nullptr, nullptr, nullptr, nullptr}, launch);
    }
    run(args, launch);
  }

  /// Launches a low-latency call, or its send alone.
  template <typename Args>
  Ticket exchange(Args args, const Launch& launch) {
    args.ticket = in_flight_.next_ticket(executor_->capturing(launch.stream));
    args.send = true;
    args.receive = !launch.send_only;
    run(args, launch);
    if (args.receive) return in_flight_.add(std::nullopt);
    std::swap(args.send, args.receive);
    return in_flight_.add(args);
  }

  /// No peer counts on a receive, so none is told of a bad one.
  void receive(Ticket ticket, const Launch& launch) {
    const std::scoped_lock lock(calls_);
    translate("receive", [&] {
      expect_sms(launch);
      // Even after a failure, which the results must then show.
      start(in_flight_.take(ticket), launch);
    });
    if (backend() == Backend::kCpu) check();
  }

  /// No peer counts on this either.
  template <typename Check>
  void change_masks(const protocol::MaskArgs& args, const Launch& launch, Check check_arguments) {
    const std::scoped_lock lock(calls_);
    check();
    translate("masks", [&] {
      runtime::expect(context_.masks,
                      "this communicator has none; create it with masks (enable_shrink)");
      check_arguments();
      start(args, launch);
    });
  }

  [[nodiscard]] std::uint64_t read(const protocol::Counter<std::uint64_t>& counter) const {
    std::uint64_t value = 0;
    translate("synchronize", [&] { executor_->read(&value, &counter, sizeof(value)); });
    return value;
  }

  void await_counts(Handle& handle) {
    if (handle.memory == nullptr || handle.memory != awaited_) {
      throw BadArgument(
          "the handle awaits no counts; call await_counts once, before the next plan");
    }
    await_ticket();
    awaited_ = nullptr;
    const auto counts =
        std::span(context_.mailbox->counts).first(std::clamp(handle.local_experts, 0, kMaxExperts));
    handle.rows = context_.mailbox->rows;
    handle.host_counts.assign(counts.begin(), counts.end());
  }

 private:
  static void expect_sms(const Launch& launch) {
    runtime::expect(launch.sms >= 0, "sms is ", launch.sms, "; give at least 1");
  }

  [[nodiscard]] bool aborted() const { return context_.mailbox->aborted.read() != 0; }

  /// The plan has the deadline: it ends by posting either the counts or a fault.
  void await_ticket() const {
    const auto planned = [&] { return context_.mailbox->planned.reached(tickets_); };
    const auto over = [&] { return planned() || failed(); };
    await(over, [&] {
      if (executor_->idle() && !over()) {
        throw Failure("the plan ended without counts", "report this as a fault in Shuttle");
      }
    });
    if (!planned() || aborted()) check();
  }

  /// The GPU is idle until the caller goes on, so this spins for as long as ranks are usually
  /// apart. Once it sleeps, it calls `meanwhile` between polls.
  template <typename Done, typename Meanwhile = void (*)()>
  void await(Done done, Meanwhile meanwhile = [] {}) const {
    using namespace std::chrono_literals;
    using Clock = std::chrono::steady_clock;
    const auto start = Clock::now();
    for (auto next_look = start + 100ms; !done();) {
      const auto now = Clock::now();
      if (now - start < 2ms) {
        relax();
      } else if (now - start < 20ms) {
        std::this_thread::yield();
      } else if (now < next_look) {
        meanwhile();
        if (backend_ == Backend::kCpu) {
          protocol::nap(now - start);
        } else {
          std::this_thread::sleep_for(20us);
        }
      } else {
        protocol::Interruptible::look_up();
        next_look = now + 20ms;
      }
    }
  }

  /// Leaves the core to its other hardware thread, which may be the rank that is awaited.
  static void relax() {
#ifdef __x86_64__
    for (int i = 0; i < 4; ++i) __builtin_ia32_pause();
#endif
  }

  Backend backend_;
  std::unique_ptr<backend::Executor> executor_;
  std::shared_ptr<runtime::Heap> heap_;
  protocol::GroupContext context_;
  runtime::Watchdog& watchdog_;
  int most_blocks_;
  std::size_t reserved_bytes_;
  std::function<void()> look_up_;
  runtime::InFlight in_flight_;
  runtime::CallLock calls_{context_.rank};
  const void* planned_ids_ = nullptr;  // Of the last plan, until its dispatch.
  std::uint64_t tickets_ = 0;
  const void* awaited_ = nullptr;  // The memory of the handle that the last ticket is for.
  mutable std::atomic<bool> reported_ = false;
};

Backend default_backend() {
  try {
    return runtime::backend_from_environment();
  } catch (const Failure& error) {
    throw Error(ErrorCode::kSystem, -1, concat("shuttle: ", error.what()));
  }
}

std::size_t staging_bytes(const StagingShape& shape) {
  try {
    return runtime::staging_bytes_for(shape);
  } catch (const BadArgument& error) {
    throw Error(ErrorCode::kInvalidArgument, -1, concat("shuttle: staging size: ", error.what()));
  } catch (const Failure& error) {
    throw Error(ErrorCode::kInvalidArgument, -1, concat("shuttle: staging size: ", error.what()));
  }
}

Communicator::Communicator(int rank, int ranks, const AllGather& all_gather,
                           const Options& options) {
  constexpr const char* kActivity = "start-up";
  if (ranks < 1 || ranks > kMaxRanks || rank < 0 || rank >= ranks || !all_gather) {
    throw Error(ErrorCode::kInvalidArgument, rank,
                message(rank, kActivity,
                        concat("the group has ", ranks, " ranks; give from 1 to ", kMaxRanks,
                               ", a rank among them, and an all-gather")));
  }
  try {
    impl_ = std::make_unique<Impl>(
        runtime::connect(transport::Rounds(rank, ranks, all_gather), options), options.interrupted);
  } catch (const transport::StartupFailure& error) {
    throw Error(ErrorCode::kSystem, error.culprit(),
                message(rank, kActivity, concat("on rank ", error.culprit(), ": ", error.what())));
  } catch (const Failure& error) {
    throw Error(ErrorCode::kSystem, rank, message(rank, kActivity, error.what()));
  }
}

Communicator::~Communicator() = default;
Communicator::Communicator(Communicator&&) noexcept = default;
Communicator& Communicator::operator=(Communicator&&) noexcept = default;

int Communicator::rank() const { return impl_->context().rank; }
int Communicator::ranks() const { return impl_->context().ranks; }
int Communicator::ranks_per_node() const { return impl_->context().neighbours(); }
Backend Communicator::backend() const { return impl_->backend(); }
Stream Communicator::stream() const { return impl_->executor().stream(); }
std::size_t Communicator::heap_bytes() const { return impl_->heap().bytes(); }

std::size_t Communicator::reserved_bytes() const { return impl_->reserved_bytes(); }

std::shared_ptr<void> Communicator::allocate_in_heap(std::size_t bytes) {
  // A peer that missed a deadline may still write, so after a failure no block is given out again.
  return impl_->failed() ? nullptr : impl_->heap().allocate(bytes);
}

std::shared_ptr<void> Communicator::allocate(std::size_t bytes) {
  if (auto block = allocate_in_heap(bytes)) return block;
  return impl_->translate(
      "allocate", [&] { return impl_->executor().allocate(std::max<std::size_t>(bytes, 1)); });
}

bool Communicator::in_heap(const void* data, std::size_t bytes) const {
  return impl_->heap().offset_of(data, bytes) != protocol::kNotInHeap;
}

void Communicator::layout(const ExpertIds& ids, std::int64_t tokens, int experts,
                          const LayoutOutput& output, const Launch& launch) {
  impl_->call("layout", launch, [&] {
    impl_->run(runtime::layout_task(impl_->context(), ids, tokens, experts, output), launch);
  });
}

std::size_t Communicator::handle_bytes(const Routing& routing) const {
  try {
    return protocol::Routes::at(nullptr, runtime::route_shape(impl_->context(), routing)).bytes;
  } catch (const BadArgument&) {
    return kRowAlignment;  // `plan` reports it, and unlike this call it can tell the peers.
  }
}

Handle Communicator::plan(const Routing& routing, void* memory, const Launch& launch) {
  return impl_->call("dispatch", launch, [&] { return impl_->plan(routing, memory, launch); });
}

void Communicator::await_counts(Handle& handle) {
  impl_->call("dispatch", {}, [&] { impl_->await_counts(handle); });
}

void Communicator::dispatch(const Handle& handle, const DispatchInput& input,
                            const DispatchOutput& output, const Launch& launch) {
  impl_->call("dispatch", launch, [&] {
    impl_->dispatch(runtime::dispatch_task(impl_->context(), impl_->heap(), handle, input, output),
                    launch);
  });
}

void Communicator::combine(const Handle& handle, const CombineInput& input,
                           const CombineOutput& output, const Launch& launch) {
  impl_->call("combine", launch, [&] {
    impl_->run(runtime::combine_task(impl_->context(), impl_->heap(), handle, input, output),
               launch);
  });
}

std::size_t Communicator::low_latency_handle_bytes(const LowLatencyHandle& handle) const {
  try {
    return protocol::low_latency::Routes::at(nullptr, runtime::shape_of(ranks(), handle)).bytes;
  } catch (const BadArgument&) {
    return kRowAlignment;  // The dispatch reports it, as above.
  }
}

Ticket Communicator::low_latency_dispatch(const LowLatencyHandle& handle,
                                          const LowLatencyDispatchInput& input,
                                          const LowLatencyDispatchOutput& output,
                                          const Launch& launch) {
  return impl_->call("low-latency dispatch", launch, [&] {
    return impl_->exchange(runtime::low_latency_task(impl_->context(), handle, input, output),
                           launch);
  });
}

Ticket Communicator::low_latency_combine(const LowLatencyHandle& handle,
                                         const LowLatencyCombineInput& input,
                                         const LowLatencyCombineOutput& output,
                                         const Launch& launch) {
  return impl_->call("low-latency combine", launch, [&] {
    return impl_->exchange(runtime::low_latency_task(impl_->context(), handle, input, output),
                           launch);
  });
}

void Communicator::receive(Ticket ticket, const Launch& launch) { impl_->receive(ticket, launch); }

void Communicator::set_mask(int rank, bool masked, const Launch& launch) {
  const auto mask = masked ? protocol::Mask::kByCaller : protocol::Mask::kNone;
  impl_->change_masks({rank, std::min(rank, kMaxRanks) + 1, mask, nullptr}, launch,
                      [&] { runtime::expect_range("the rank", rank, 0, ranks() - 1); });
}

void Communicator::clear_masks(const Launch& launch) {
  impl_->change_masks({0, ranks(), protocol::Mask::kNone, nullptr}, launch, [] {});
}

void Communicator::read_masks(std::int32_t* masked, const Launch& launch) {
  impl_->change_masks({0, 0, {}, masked}, launch,
                      [&] { runtime::expect_array("the output", masked, ranks(), 4); });
}

std::string Communicator::dump() const { return impl_->dump(); }

void Communicator::refuse(std::string_view reason, const Launch& launch) {
  impl_->call("refuse", launch, [&] { impl_->refuse(reason, launch); });
}

void Communicator::check() const { impl_->check(); }

void Communicator::synchronize() { impl_->synchronize(); }

void Communicator::abort() noexcept { impl_->abort(); }

std::uint64_t Communicator::bytes_between_ranks() {
  return impl_->read(impl_->context().state().bytes_between_ranks) + bytes_between_nodes();
}

std::uint64_t Communicator::bytes_between_nodes() {
  return impl_->read(impl_->context().state().network.bytes);
}

}  // namespace shuttle
