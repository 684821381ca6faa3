// What a communicator holds, and how it runs a call: locks, checks, launches and errors.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "backend/cuda/nvtx.hpp"
#include "common/process.hpp"
#include "runtime/calls/call_lock.hpp"
#include "runtime/calls/host_wait.hpp"
#include "runtime/calls/in_flight.hpp"
#include "runtime/calls/throughput_args.hpp"
#include "runtime/health/dump.hpp"
#include "runtime/health/messages.hpp"
#include "runtime/health/watchdog.hpp"
#include "runtime/heap.hpp"
#include "runtime/setup/connect.hpp"
#include "runtime/setup/drain.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle {

class Communicator::Impl {
  using BadArgument = runtime::BadArgument;
  using MaskArgs = protocol::MaskArgs;
  using Operation = protocol::Operation;

 public:
  Impl(runtime::Connection connection, const std::function<bool()>& interrupted)
      : backend_(connection.settings.backend),
        link_(connection.link),
        executor_(std::move(connection.executor)),
        heap_(std::make_shared<runtime::Heap>(connection.heap)),
        deferred_heap_(connection.deferred_heap),
        context_(connection.context),
        watchdog_(*connection.watchdog),
        max_blocks_(connection.max_blocks),
        reserved_bytes_(connection.reserved_bytes),
        poll_interrupt_([this, interrupted] {
          if (interrupted && !aborted() && interrupted()) abort();
        }) {}

  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    executor_->drain();
    runtime::drain_network(context_, *executor_, in_flight_.any() && !failed());
    watchdog_.note_closing();
    watchdog_.save_failure();
    const auto error = reported_ || aborted() ? std::nullopt : runtime::failure_of(context_);
    if (error)
      std::ignore = std::fprintf(stderr, "%s\n", error->what());  // The last chance to say it.
    executor_.reset();  // With it goes every other use of the heap's mapping.
    heap_->close();
  }

  [[nodiscard]] const protocol::GroupContext& context() const { return context_; }
  [[nodiscard]] Backend backend() const { return backend_; }
  [[nodiscard]] NodeLink link() const { return link_; }
  [[nodiscard]] backend::Executor& executor() const { return *executor_; }
  [[nodiscard]] runtime::Heap& heap() const { return *heap_; }

  [[nodiscard]] std::size_t reserved_bytes() const { return reserved_bytes_; }

  [[nodiscard]] bool inherited() const { return !maker_.is_current(); }
  [[nodiscard]] bool failed() const { return context_.host_status->failed_or_aborted(); }

  void abort() const noexcept { context_.host_status->aborted.write(1); }

  [[nodiscard]] std::string dump() const {
    // A failure leaves a copy from its own time.
    if (!context_.host_status->failed.reached(1))
      translate("dump", [&] { executor_->copy_flight_recorder(context_); });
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
    const cuda_backend::NvtxRange range(activity);
    const protocol::Interruptible interruptible(poll_interrupt_);
    try {
      return action();
    } catch (const BadArgument& error) {
      throw Error(ErrorCode::kInvalidArgument, rank,
                  runtime::message(rank, activity, error.what()));
    } catch (const Failure& error) {
      throw Error(ErrorCode::kSystem, rank, runtime::message(rank, activity, error.what()));
    }
  }

  void wait_for_calls() const {
    translate("synchronize", [&] {
      // An aborted rank's kernels end by themselves, but may be queued behind any other work.
      runtime::await_on_host(backend_, [&] { return aborted() || executor_->idle(); });
      if (!aborted()) executor_->synchronize();
    });
    check();
  }

  void synchronize() {
    wait_for_calls();
    // A call that another thread is making has a deadline of its own for the same peers.
    const std::unique_lock lock(calls_, std::try_to_lock);
    if (!lock) return;
    translate("synchronize", [&] {
      await_delivery();
      if (record_losses()) executor_->synchronize();
    });
    check();
  }

  /// A call that no peer counts on. It takes no sequence number, even if its arguments are bad.
  template <typename Action>
  auto local_call(const char* activity, Action action) {
    const std::scoped_lock lock(calls_);
    check();
    return translate(activity, action);
  }

  /// One that they do count on: if its arguments are bad, they are told.
  template <typename Action>
  auto call(Operation operation, const Launch& launch, Action action) {
    return local_call(runtime::name_of(operation), [&] {
      last_call_ = operation;
      try {
        return action();
      } catch (const BadArgument& error) {
        refuse(error.what(), launch);
        throw;
      }
    });
  }

  /// `capturing` is of `launch.stream`, if the call has had to ask already.
  void start(const backend::Task& task, const Launch& launch, std::optional<bool> capturing = {}) {
    expect_sms(launch);
    const bool low_latency = std::visit(
        []<typename Args>(const Args&) {
          return std::is_base_of_v<protocol::low_latency::CommonArgs, Args>;
        },
        task);
    const int wanted = launch.sms == 0 ? executor_->default_blocks(low_latency) : launch.sms;
    const std::uint64_t number = context_.host_status->launches.read() + 1;
    context_.host_status->launches.write(number);
    context_.launch = static_cast<std::uint32_t>(number);
    executor_->run(context_, task, launch, std::min(wanted, max_blocks_), capturing);
  }

  /// For a task that involves peers.
  void run(const backend::Task& task, const Launch& launch, std::optional<bool> capturing = {}) {
    record_losses();
    start(task, launch, capturing);
    finish(/*writes_too=*/!launch.send_only);
  }

  /// On the CPU, ends a call and throws its failure. On a GPU a fault may not be known yet, so a
  /// check here would only make errors come at random.
  void finish(bool writes_too) {
    if (backend() != Backend::kCpu) return;
    if (writes_too) await_delivery();
    // The call did hear from those peers, and so the masks that it leaves must not name them yet.
    if (!context_.masks || !protocol::is_low_latency(last_call_)) record_losses();
    check();
  }

  /// The caller gets an exception and not a result, so its stream must wait whatever it asked for.
  void refuse(std::string_view reason, const Launch& launch) {
    const bool plans = last_call_ == Operation::kPlan || last_call_ == Operation::kBalance;
    const Operation refused = plans ? Operation::kDispatch : last_call_;
    run(protocol::RefuseArgs{refused, runtime::to_reason(reason)},
        {.stream = launch.stream, .sms = 1});
  }

  Handle plan(const Routing& routing, void* memory, const Launch& launch) {
    protocol::throughput::PlanArgs args = runtime::plan_task(context_, routing, memory);
    std::optional<bool> capturing;
    if (!routing.max_rows) {
      capturing = executor_->capturing(launch.stream);
      if (*capturing) {
        throw BadArgument(
            "a CUDA graph cannot wait for counts on the host; give the rows of a "
            "worst-case output as max_rows (num_worst_tokens)");
      }
      args.plan_number = ++plan_number_;
    }
    make_deferred_heap(launch);
    run(args, launch, capturing);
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
    if (args.plan_number != 0) {
      awaited_ = memory;
      if (!routing.defer_counts) await_counts(handle);
    }
    return handle;
  }

  /// Ids that no plan has just seen are checked first. A fault found while rows move would come too
  /// late: peers could write over the outputs after they had been poisoned.
  void dispatch(const protocol::throughput::DispatchArgs& args, const Launch& launch) {
    runtime::expect(!args.tentative || args.routes.summary == awaited_,
                    "the output is tentative but the handle awaits no counts; plan with "
                    "defer_counts, and dispatch before await_counts");
    const void* planned = std::exchange(planned_ids_, nullptr);
    if (args.ids.data != nullptr && args.ids.data != planned) {
      const protocol::CheckedIds ids{args.ids, args.routes.tokens, args.record.topk,
                                     args.routes.placement};
      start(protocol::throughput::LayoutArgs{ids, nullptr, nullptr, nullptr, nullptr}, launch);
    }
    transfer(args, launch);
  }

  /// Runs a dispatch or a combine.
  void transfer(auto args, Launch launch) {
    make_deferred_heap(launch);
    if (backend_ == Backend::kCuda && link_ == NodeLink::kHost) {
      // Warps take turns to write and to read. Short turns keep both directions of PCIe busy, and
      // it is so slow that the further fences do not count.
      args.batch = std::min(args.batch, 2 * protocol::kPieceBytes / args.split.piece_bytes);
    }
    if (takes_whole_gpu(args, launch)) {
      // Under MPS another group may share the GPUs, and one block is enough for its call to end.
      launch.sms = max_blocks_ - (context_.ranks > 1 ? 1 : 0);
      if (context_.ranks > 1) args.part = protocol::throughput::Part::kAfterHandshake;
    }
    run(args, launch);
  }

  /// Launches a low-latency call, or its send alone.
  template <typename Args>
  Ticket send(Args args, const Launch& launch) {
    const bool capturing = executor_->capturing(launch.stream);
    args.pending_slot = in_flight_.next_pending_slot(capturing);
    args.send = true;
    args.receive = !launch.send_only;
    run(args, launch, capturing);
    if (args.receive) return in_flight_.add(std::nullopt);
    std::swap(args.send, args.receive);
    return in_flight_.add(args);
  }

  /// No peer counts on a receive, so none is told of a bad one.
  void receive(Ticket ticket, const Launch& launch, bool wanted) {
    const std::scoped_lock lock(calls_);
    translate("receive", [&] {
      expect_sms(launch);
      runtime::expect(wanted || !executor_->capturing(launch.stream),
                      "a graph cannot capture a discard; make it outside the capture");
      // Even after a failure, which the results must then show.
      run(wanted ? in_flight_.take(ticket)
                 : in_flight_.take_unwanted(ticket, context_.flagged_packets()),
          {launch.stream, launch.after, launch.done, launch.wait, launch.sms});
    });
    if (context_.holds_on_fault) check();  // The stream may have been released already.
  }

  template <typename Check>
  void change_masks(const MaskArgs& args, const Launch& launch, Check check_arguments) {
    local_call("masks", [&] {
      runtime::expect(context_.masks,
                      "this communicator has none; create it with masks (enable_shrink)");
      check_arguments();
      if (args.action != MaskArgs::kRead) record_losses();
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
    await_plan();
    awaited_ = nullptr;
    const auto counts = std::span(context_.host_status->counts)
                            .first(std::clamp(handle.local_experts, 0, kMaxExperts));
    handle.rows = context_.host_status->rows;
    handle.host_counts.assign(counts.begin(), counts.end());
  }

 private:
  static void expect_sms(const Launch& launch) {
    runtime::expect(launch.sms >= 0, "sms is ", launch.sms, "; give at least 1");
  }

  /// For a call whose arguments have passed every check: one that is refused must wait for nobody,
  /// and leave the heap to the next.
  void make_deferred_heap(const Launch& launch) {
    if (!deferred_heap_) return;
    expect_sms(launch);
    const runtime::DeferredHeap deferred = *deferred_heap_;
    deferred_heap_.reset();
    // The graph's kernels know of no heap, and a replay may meet any later call of a peer.
    if (executor_->capturing(launch.stream)) return;
    const auto await_tasks = [&] {
      // A failure can hold the stream until this call has returned.
      runtime::await_on_host(backend_, [&] { return failed() || executor_->idle(); });
      check();
    };
    await_tasks();
    deferred.make(context_, *heap_, *executor_, [&](const backend::Task& task) {
      run(task, {.stream = launch.stream, .after = launch.after, .wait = false, .sms = 1});
      await_tasks();
    });
  }

  /// A call that overlaps nothing and names no cap would leave the other SMs idle. But two ranks
  /// could fill their GPUs with calls of different communicators, and each wait for the other. A
  /// graph may be replayed after a second communicator has been opened.
  [[nodiscard]] bool takes_whole_gpu(const protocol::throughput::CommonArgs& args,
                                     const Launch& launch) const {
    // Less is moved in about the time of the further launch for the handshake.
    constexpr std::int64_t kLeastBytes = 8 << 20;
    if (backend_ != Backend::kCuda || launch.sms != 0 || launch.after != nullptr || !launch.wait ||
        max_blocks_ <= executor_->default_blocks(/*low_latency=*/false))
      return false;
    const std::int64_t bytes = (args.routes.tokens + args.header.rows_held) * args.split.row_bytes;
    return context_.ranks == 1 || (bytes >= kLeastBytes && executor_->is_alone_on_gpu() &&
                                   !executor_->capturing(launch.stream));
  }

  [[nodiscard]] bool aborted() const { return context_.host_status->aborted.read() != 0; }

  /// The plan has the deadline: it ends by posting either the counts or a fault.
  void await_plan() const {
    const auto planned = [&] { return context_.host_status->planned.reached(plan_number_); };
    const auto over = [&] { return planned() || failed(); };
    runtime::await_on_host(backend_, over, [&] {
      if (executor_->idle() && !over()) {
        throw Failure("the plan ended without counts", "report this as a fault in Shuttle");
      }
    });
    if (!planned() || aborted()) check();
  }

  void await_delivery() {
    const auto more = runtime::await_delivery_on_host(context_, *executor_, last_call_);
    losses_.insert(losses_.end(), more.begin(), more.end());
  }

  /// Masks the peers that did not take this rank's writes, or fails. Returns whether there were
  /// any.
  bool record_losses() {
    if (losses_.empty()) return false;
    for (const MaskArgs& loss : std::exchange(losses_, {})) start(loss, {executor_->stream()});
    return true;
  }

  transport::Process maker_;
  Backend backend_;
  NodeLink link_;
  std::unique_ptr<backend::Executor> executor_;
  std::shared_ptr<runtime::Heap> heap_;
  std::optional<runtime::DeferredHeap> deferred_heap_;  // Until the first throughput call.
  protocol::GroupContext context_;
  runtime::Watchdog& watchdog_;
  int max_blocks_;
  std::size_t reserved_bytes_;
  std::function<void()> poll_interrupt_;
  runtime::InFlight in_flight_;
  runtime::CallLock calls_{context_.rank};
  Operation last_call_ = Operation::kPlan;
  std::vector<MaskArgs> losses_;       // Yet to be recorded.
  const void* planned_ids_ = nullptr;  // Of the last plan, until its dispatch.
  std::uint64_t plan_number_ = 0;
  const void* awaited_ = nullptr;  // The memory of the handle whose counts are awaited.
  mutable std::atomic<bool> reported_ = false;
};

}  // namespace shuttle
