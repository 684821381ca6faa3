// A communicator as Python holds it.
#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <vector>

#include "all_gather.hpp"
#include "arguments.hpp"
#include "errors.hpp"
#include "gil.hpp"
#include "pool.hpp"

namespace shuttle::binding {

namespace nb = nanobind;

/// Returns whether one raised. Its exception stays set, and takes the place of the call's own.
inline bool run_signal_handlers() {
  if (::gettid() != ::getpid()) return false;  // Python runs them on the main thread only.
  const WithGil gil;
  return PyErr_CheckSignals() != 0;
}

class Native {
 public:
  Native(int rank, int ranks, const nb::callable& gather, bool cuda, Address stream,
         std::optional<std::size_t> heap_bytes, std::size_t staging_bytes,
         std::optional<double> timeout, bool allow_mnnvl, const NetworkTuple& network, bool masks,
         std::optional<bool> exit_on_graph_fault, std::optional<bool> async_errors) {
    const WithoutGil no_gil;
    const auto deliver = [callers = callers_](const Error& error, std::uint64_t launch) {
      callers->deliver(error, launch);
    };
    communicator_ =
        std::make_shared<Communicator>(rank, ranks, all_gather_of(gather),
                                       Options{.backend = cuda ? Backend::kCuda : Backend::kCpu,
                                               .heap_bytes = heap_bytes,
                                               .staging_bytes = staging_bytes,
                                               .timeout_seconds = timeout,
                                               .allow_mnnvl = allow_mnnvl,
                                               .stream = std::bit_cast<Stream>(stream),
                                               .network = network_of(network),
                                               .interrupted = run_signal_handlers,
                                               .masks = masks,
                                               .exit_on_graph_fault = exit_on_graph_fault,
                                               .on_fault = deliver,
                                               .async_errors = async_errors,
                                               .before_exit = flush_python_files});
    in_use_ = communicator_.load();
  }
  Native(const Native&) = delete;
  Native& operator=(const Native&) = delete;
  ~Native() { close(); }

  void close() {
    const WithoutGil no_gil;
    communicator_.store(nullptr);
  }

  /// A call holds its own reference, so that another thread's `close` cannot pull it away.
  [[nodiscard]] std::shared_ptr<Communicator> get() const {
    if (auto open = communicator_.load()) return open;
    throw Error(ErrorCode::kInvalidArgument, -1,
                "shuttle: the communicator is closed; make a new one");
  }

  /// Runs `action` on it. If that throws, the failure goes first: the thread then counts as told.
  template <typename Action>
  auto use(Action action) const {
    const auto open = get();
    try {
      return action(*open);
    } catch (const Error&) {
      if (!open->inherited()) raise_failure(*open);
      throw;
    }
  }

  /// The same for an `action` that launches. The thread is on record before it can have any result.
  template <typename Action>
  auto call(Action action) const {
    return use([&](Communicator& open) {
      struct Launching {
        Callers& callers;
        const Communicator& communicator;
        ~Launching() { callers.leave(communicator.launches()); }
      };
      if (open.backend() == Backend::kCpu || open.inherited()) return action(open);
      callers_->enter();
      const Launching launching{*callers_, open};
      return action(open);
    });
  }

  /// It also reaches a call that another thread was making when this was closed. Unless the failure
  /// is `known`, this thread gets it too: the abort may come from a signal handler.
  void abort(bool known) const {
    const auto open = in_use_.lock();
    if (!open || open->inherited()) return;
    if (known) callers_->note_told();
    open->abort();
  }
  [[nodiscard]] bool failure_known() const { return callers_->any_told(); }

  void offer(bool offered) const { offer_heap(offered ? get() : nullptr); }

  [[nodiscard]] std::optional<nb::ndarray<std::uint8_t>> allocate_on_host(std::size_t bytes) const {
    auto block = std::make_unique<std::shared_ptr<void>>(get()->allocate_in_heap(bytes));
    void* data = block->get();
    if (data == nullptr) return std::nullopt;
    const nb::capsule owner(block.release(), [](void* owned) noexcept {
      delete static_cast<std::shared_ptr<void>*>(owned);
    });
    return nb::ndarray<std::uint8_t>(data, {bytes}, owner, {}, nb::dtype<std::uint8_t>(),
                                     nb::device::cpu::value);
  }

  void layout(const Array& ids, int experts, const Array& per_rank, const Array& per_expert,
              const Array& in_rank, const MaybeArray& per_node, const LaunchTuple& launch) const {
    call([&](Communicator& open) {
      open.layout(ids_of(ids), ids.rows, experts,
                  {data_of<std::int32_t>(per_rank), data_of<std::int32_t>(per_expert),
                   data_of<bool>(in_rank), data_of<std::int32_t>(per_node)},
                  launch_of(launch));
    });
  }

  [[nodiscard]] std::size_t handle_bytes(std::int64_t tokens, int experts, int topk,
                                         int alignment) const {
    static constexpr std::int64_t kSomeId = 0;  // Only the ids' shape counts here.
    Routing routing = routing_of(tokens, experts, std::nullopt, alignment);
    routing.ids = ExpertIds{&kSomeId, Type::kInt64, std::max(topk, 1)};
    return get()->handle_bytes(routing);
  }

  /// Gives the 32-bit word of the handle's memory where the source ends start.
  [[nodiscard]] std::int64_t plan(const Array& memory, const Array& x, const MaybeArray& scales,
                                  const MaybeArray& ids, const MaybeArray& weights, int experts,
                                  int alignment, std::optional<std::int64_t> max_rows,
                                  const MaybeArray& in_rank, const MaybeArray& per_expert,
                                  bool backward, const LaunchTuple& launch) const {
    Routing routing = routing_of(x.rows, experts, ids, alignment);
    routing.payload = input_of(x, scales, ids, weights, backward);
    routing.max_rows = max_rows;
    routing.token_in_rank = given<bool>(in_rank);
    routing.tokens_per_expert = given<std::int32_t>(per_expert);
    routing.defer_counts = true;
    const Handle handle = call(
        [&](Communicator& open) { return open.plan(routing, memory.data, launch_of(launch)); });
    return handle.source_ends - static_cast<const std::int32_t*>(memory.data);
  }

  [[nodiscard]] std::tuple<std::int64_t, std::vector<std::int32_t>> await_counts(
      const Array& memory, int local_experts) const {
    Handle handle{.memory = memory.data, .local_experts = local_experts};
    use([&](Communicator& open) { open.await_counts(handle); });
    return {handle.rows, std::move(handle.host_counts)};
  }

  void dispatch(const HandleTuple& handle, const Array& x, const MaybeArray& scales,
                const MaybeArray& ids, const MaybeArray& weights, const Array& x_out,
                const MaybeArray& scales_out, const MaybeArray& ids_out,
                const MaybeArray& weights_out, const MaybeArray& sources_out,
                const MaybeArray& counts_out, const MaybeArray& source_ends_out, bool backward,
                const LaunchTuple& launch) const {
    call([&](Communicator& open) {
      open.dispatch(handle_of(handle), input_of(x, scales, ids, weights, backward),
                    {x_out.data, data_of(scales_out), data_of(ids_out), data_of<float>(weights_out),
                     data_of<std::int32_t>(sources_out), data_of<std::int32_t>(counts_out),
                     data_of<std::int32_t>(source_ends_out)},
                    launch_of(launch));
    });
  }

  void combine(const HandleTuple& handle, const Array& x, const MaybeArray& weights,
               const MaybeArray& bias0, const MaybeArray& bias1, const MaybeArray& order_by,
               const Array& x_out, const MaybeArray& weights_out, bool backward,
               const LaunchTuple& launch) const {
    const int topk = weights_out ? static_cast<int>(weights_out->columns) : 0;
    call([&](Communicator& open) {
      open.combine(handle_of(handle),
                   {x.data,
                    hidden_of(x),
                    type_of(x),
                    given<float>(weights),
                    topk,
                    {data_of(bias0), data_of(bias1)},
                    ids_of(order_by),
                    backward},
                   {x_out.data, data_of<float>(weights_out)}, launch_of(launch));
    });
  }

  [[nodiscard]] std::size_t low_latency_handle_bytes(std::int64_t tokens, int max_tokens,
                                                     int experts, int topk) const {
    return get()->low_latency_handle_bytes({nullptr, tokens, max_tokens, experts, topk});
  }

  [[nodiscard]] std::uint64_t low_latency_dispatch(
      const LowLatencyTuple& handle, const Array& x, const Array& ids, std::uint8_t quantization,
      const Array& x_out, const MaybeArray& scales_out, const Array& counts, const Array& sources,
      const Array& runs, const MaybeArray& total_counts, const MaybeArray& waits,
      const LaunchTuple& launch, bool send_only) const {
    return call([&](Communicator& open) {
      return static_cast<std::uint64_t>(open.low_latency_dispatch(
          handle_of(handle),
          {x.data, x.columns, type_of(x), ids_of(ids), Quantization{quantization}},
          {x_out.data, data_of(scales_out), data_of<std::int32_t>(counts),
           data_of<std::int32_t>(sources), data_of<std::int64_t>(runs),
           data_of<std::int32_t>(total_counts), data_of<std::int64_t>(waits)},
          launch_of(launch, send_only)));
    });
  }

  [[nodiscard]] std::uint64_t low_latency_combine(const LowLatencyTuple& handle, const Array& x,
                                                  bool logfmt, const Array& weights,
                                                  const MaybeArray& ids, const Array& x_out,
                                                  const MaybeArray& waits,
                                                  const MaybeArray& incomplete,
                                                  const LaunchTuple& launch, bool send_only) const {
    return call([&](Communicator& open) {
      return static_cast<std::uint64_t>(open.low_latency_combine(
          handle_of(handle),
          {x.data, x.columns, type_of(x), x.row_stride, data_of<float>(weights),
           ids_of(ids).value_or(ExpertIds{}), logfmt},
          {x_out.data, data_of<std::int64_t>(waits), data_of<bool>(incomplete)},
          launch_of(launch, send_only)));
    });
  }

 private:
  void raise_failure(const Communicator& open) const {
    try {
      open.check();
    } catch (const Error&) {
      callers_->note_told();
      throw;
    }
  }

  std::shared_ptr<Callers> callers_ = std::make_shared<Callers>();
  std::atomic<std::shared_ptr<Communicator>> communicator_;
  std::weak_ptr<Communicator> in_use_;
};

}  // namespace shuttle::binding
