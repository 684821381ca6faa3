// shuttle_ep._native: the C++ API over DLPack tensors. It is private; _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <unistd.h>

#include <atomic>
#include <bit>
#include <string>
#include <tuple>

#include "all_gather.hpp"
#include "arrays.hpp"
#include "cpu/sum.hpp"
#include "cuda/parts.hpp"
#include "doctor.hpp"
#include "gil.hpp"
#include "pool.hpp"
#include "runtime/messages.hpp"
#include "runtime/nodes.hpp"

namespace nb = nanobind;

namespace shuttle::binding {
namespace {

using Address = std::uintptr_t;

/// The caller's stream, the event to start after, whether the stream waits, and the SMs.
using LaunchTuple = std::tuple<Address, Address, bool, int>;
/// Memory, token rows, tokens, experts, top-k, alignment (0 for rank-major order), and rows.
using HandleTuple = std::tuple<Array, MaybeArray, std::int64_t, int, int, int, std::int64_t>;
/// The 32-bit words of the handle's memory where the counts start and end, and the source ends
/// start.
using Planned = std::tuple<std::tuple<std::int64_t, std::int64_t>, std::int64_t>;

/// Memory; and tokens, the most tokens, experts and top-k.
using LowLatencyTuple = std::tuple<Array, std::tuple<std::int64_t, int, int, int>>;
/// The members of `NetworkOptions`, with numbers for its enumerations.
using NetworkTuple =
    std::tuple<std::optional<int>, std::optional<std::uint8_t>, std::optional<std::uint8_t>,
               std::optional<bool>, std::optional<std::string>, std::optional<int>,
               std::optional<bool>>;

template <typename Enumeration>
std::optional<Enumeration> choice_of(std::optional<std::uint8_t> number) {
  return number ? std::optional(Enumeration{*number}) : std::nullopt;
}

NetworkOptions network_of(const NetworkTuple& options) {
  const auto& [ranks_per_node, topology, network, eager, nic, service_level, host_staging] =
      options;
  return {.ranks_per_node = ranks_per_node,
          .topology = choice_of<Topology>(topology),
          .network = choice_of<Network>(network),
          .eager = eager,
          .nic = nic,
          .service_level = service_level,
          .host_staging = host_staging};
}

Launch launch_of(const LaunchTuple& launch, bool send_only = false) {
  const auto [stream, after, wait, sms] = launch;
  return {
      std::bit_cast<Stream>(stream), std::bit_cast<Event>(after), nullptr, wait, sms, send_only};
}

Order order_of(int alignment) { return alignment == 0 ? Order::kRankMajor : Order::kExpertMajor; }

Handle handle_of(const HandleTuple& handle) {
  const auto& [memory, token_rows, tokens, experts, topk, alignment, rows] = handle;
  return {.memory = memory.data,
          .tokens = tokens,
          .experts = experts,
          .topk = topk,
          .order = order_of(alignment),
          .alignment = std::max(alignment, 1),
          .rows = rows,
          .token_rows = data_of<std::int32_t>(token_rows)};
}

LowLatencyHandle handle_of(const LowLatencyTuple& handle) {
  const auto& [memory, shape] = handle;
  const auto [tokens, max_tokens, experts, topk] = shape;
  return {memory.data, tokens, max_tokens, experts, topk};
}

Routing routing_of(std::int64_t tokens, int experts, const MaybeArray& ids, int alignment) {
  return {.tokens = tokens,
          .experts = experts,
          .ids = ids_of(ids),
          .order = order_of(alignment),
          .alignment = std::max(alignment, 1)};
}

DispatchInput input_of(const Array& x, const MaybeArray& scales, const MaybeArray& ids,
                       const MaybeArray& weights) {
  return {x.data, hidden_of(x), type_of(x), scales_of(scales), ids_of(ids), given<float>(weights)};
}

/// Collective: the nodes that a communicator of these ranks would find.
int find_ranks_per_node(int rank, int ranks, const nb::callable& gather) {
  const AllGather all_gather = all_gather_of(gather);
  try {
    return runtime::find_ranks_per_node(transport::Rounds(rank, ranks, all_gather));
  } catch (const transport::StartupFailure& error) {
    throw Error(ErrorCode::kSystem, error.culprit(),
                concat("shuttle: rank ", rank, ": finding the nodes: on rank ", error.culprit(),
                       ": ", error.what()));
  }
}

/// Returns whether one raised. Its exception stays set, and takes the place of the call's own.
bool run_signal_handlers() {
  if (::gettid() != ::getpid()) return false;  // Python runs them on the main thread only.
  const WithGil gil;
  return PyErr_CheckSignals() != 0;
}

class Native {
 public:
  Native(int rank, int ranks, const nb::callable& gather, bool cuda, Address stream,
         std::optional<std::size_t> heap_bytes, std::size_t staging_bytes,
         std::optional<double> timeout, bool allow_mnnvl, const NetworkTuple& network, bool masks,
         std::optional<bool> exit_on_graph_fault) {
    const WithoutGil no_gil;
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
                                               .exit_on_graph_fault = exit_on_graph_fault});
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
    get()->layout(ids_of(ids), ids.rows, experts,
                  {data_of<std::int32_t>(per_rank), data_of<std::int32_t>(per_expert),
                   data_of<bool>(in_rank), data_of<std::int32_t>(per_node)},
                  launch_of(launch));
  }

  [[nodiscard]] std::size_t handle_bytes(std::int64_t tokens, int experts, int topk,
                                         int alignment) const {
    static constexpr std::int64_t kSomeId = 0;  // Only the ids' shape counts here.
    Routing routing = routing_of(tokens, experts, std::nullopt, alignment);
    routing.ids = ExpertIds{&kSomeId, Type::kInt64, std::max(topk, 1)};
    return get()->handle_bytes(routing);
  }

  [[nodiscard]] Planned plan(const Array& memory, const Array& x, const MaybeArray& scales,
                             const MaybeArray& ids, const MaybeArray& weights, int experts,
                             int alignment, std::optional<std::int64_t> max_rows,
                             const MaybeArray& in_rank, const MaybeArray& per_expert,
                             const LaunchTuple& launch) const {
    Routing routing = routing_of(x.rows, experts, ids, alignment);
    routing.payload = input_of(x, scales, ids, weights);
    routing.max_rows = max_rows;
    routing.token_in_rank = given<bool>(in_rank);
    routing.tokens_per_expert = given<std::int32_t>(per_expert);
    routing.defer_counts = true;
    const Handle handle = get()->plan(routing, memory.data, launch_of(launch));
    const auto* words = static_cast<const std::int32_t*>(memory.data);
    return {{handle.counts - words, handle.counts + handle.local_experts - words},
            handle.source_ends - words};
  }

  [[nodiscard]] std::tuple<std::int64_t, std::vector<std::int32_t>> await_counts(
      const Array& memory, int local_experts) const {
    Handle handle{.memory = memory.data, .local_experts = local_experts};
    get()->await_counts(handle);
    return {handle.rows, std::move(handle.host_counts)};
  }

  void dispatch(const HandleTuple& handle, const Array& x, const MaybeArray& scales,
                const MaybeArray& ids, const MaybeArray& weights, const Array& x_out,
                const MaybeArray& scales_out, const MaybeArray& ids_out,
                const MaybeArray& weights_out, const MaybeArray& sources_out,
                const LaunchTuple& launch) const {
    get()->dispatch(handle_of(handle), input_of(x, scales, ids, weights),
                    {x_out.data, data_of(scales_out), data_of(ids_out), data_of<float>(weights_out),
                     data_of<std::int32_t>(sources_out)},
                    launch_of(launch));
  }

  void combine(const HandleTuple& handle, const Array& x, const MaybeArray& weights,
               const MaybeArray& bias0, const MaybeArray& bias1, const MaybeArray& order_by,
               const Array& x_out, const MaybeArray& weights_out, const LaunchTuple& launch) const {
    const int topk = weights_out ? static_cast<int>(weights_out->columns) : 0;
    get()->combine(handle_of(handle),
                   {x.data,
                    hidden_of(x),
                    type_of(x),
                    given<float>(weights),
                    topk,
                    {data_of(bias0), data_of(bias1)},
                    ids_of(order_by)},
                   {x_out.data, data_of<float>(weights_out)}, launch_of(launch));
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
    return static_cast<std::uint64_t>(get()->low_latency_dispatch(
        handle_of(handle), {x.data, x.columns, type_of(x), ids_of(ids), Quantization{quantization}},
        {x_out.data, data_of(scales_out), data_of<std::int32_t>(counts),
         data_of<std::int32_t>(sources), data_of<std::int64_t>(runs),
         data_of<std::int32_t>(total_counts), data_of<std::int64_t>(waits)},
        launch_of(launch, send_only)));
  }

  [[nodiscard]] std::uint64_t low_latency_combine(const LowLatencyTuple& handle, const Array& x,
                                                  bool logfmt, const Array& weights,
                                                  const MaybeArray& ids, const Array& x_out,
                                                  const MaybeArray& waits,
                                                  const MaybeArray& incomplete,
                                                  const LaunchTuple& launch, bool send_only) const {
    return static_cast<std::uint64_t>(get()->low_latency_combine(
        handle_of(handle),
        {x.data, x.columns, type_of(x), x.row_stride, data_of<float>(weights),
         ids_of(ids).value_or(ExpertIds{}), logfmt},
        {x_out.data, data_of<std::int64_t>(waits), data_of<bool>(incomplete)},
        launch_of(launch, send_only)));
  }

 private:
  std::atomic<std::shared_ptr<Communicator>> communicator_;
};

/// `rows` has the same number for each row of `sums`. Without a stream they are on the CPU.
void add_parts(const Array& rows, const MaybeArray& bias0, const MaybeArray& bias1,
               const Array& sums, std::optional<Address> stream) {
  if (sums.rows == 0) return;
  const backend::Parts parts{type_of(sums),
                             sums.rows,
                             sums.columns * item_bytes(sums),
                             static_cast<int>(rows.rows / sums.rows),
                             {data_of<const std::byte>(bias0), data_of<const std::byte>(bias1)},
                             static_cast<const std::byte*>(rows.data),
                             static_cast<std::byte*>(sums.data)};
  if (stream) {
    gpu::add_parts(parts, std::bit_cast<Stream>(*stream));
  } else {
    cpu::add_parts(parts);
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (PyErr_Occurred() != nullptr) return;
    const nb::object type = nb::module_::import_("shuttle_ep._error").attr("Error");
    // The text may quote the environment or a peer, which need not be UTF-8.
    const nb::object text = nb::bytes(error.what()).attr("decode")("utf-8", "replace");
    PyErr_SetObject(type.ptr(), type(text, runtime::name_of(error.code()), error.culprit()).ptr());
  }
}

}  // namespace
}  // namespace shuttle::binding

NB_MODULE(_native, module) {
  using namespace shuttle::binding;  // NOLINT(google-build-using-namespace)
  using shuttle::Backend;
  const nb::call_guard<WithoutGil> no_gil;

  nb::set_leak_warnings(false);  // Frameworks keep a communicator until the process ends.
  nb::register_exception_translator(translate);
  module.attr("MAX_TOKENS") = shuttle::kMaxTokens;
  module.attr("MAX_LOW_LATENCY_TOKENS") = shuttle::kMaxLowLatencyTokens;
  module.attr("MAX_LOW_LATENCY_HIDDEN") = shuttle::kMaxLowLatencyHidden;
  module.attr("MAX_EXPERTS") = shuttle::kMaxExperts;
  module.attr("MAX_TOPK") = shuttle::kMaxTopK;
  module.attr("MAX_RANKS") = shuttle::kMaxRanks;
  module.attr("MAX_ALIGNMENT") = shuttle::kMaxAlignment;
  bind_doctor(module);
  module.def("is_ready", is_ready);
  module.def("add_parts", add_parts, no_gil);
  module.def("describe_tensors_by", Description::set_source);
  module.def("find_ranks_per_node", find_ranks_per_node);
  module.def("cuda_is_default", [] { return shuttle::default_backend() == Backend::kCuda; });

  module.def("staging_bytes", [](int ranks, int max_tokens, std::int64_t hidden, int topk,
                                 bool wide, const NetworkTuple& network, bool masks, int experts) {
    using shuttle::Type;
    return shuttle::staging_bytes({ranks, max_tokens, hidden, topk,
                                   wide ? Type::kFloat32 : Type::kBFloat16, network_of(network),
                                   masks, experts});
  });

  nb::class_<Native>(module, "Communicator")
      .def(nb::init<int, int, const nb::callable&, bool, Address, std::optional<std::size_t>,
                    std::size_t, std::optional<double>, bool, const NetworkTuple&, bool,
                    std::optional<bool>>())
      .def("close", &Native::close)
      .def("ranks_per_node", [](const Native& self) { return self.get()->ranks_per_node(); })
      .def("heap_bytes", [](const Native& self) { return self.get()->heap_bytes(); })
      .def("segment_bytes", [](const Native& self) { return self.get()->reserved_bytes(); })
      .def("in_heap",
           [](const Native& self, Address data, std::size_t bytes) {
             return self.get()->in_heap(std::bit_cast<const void*>(data), bytes);
           })
      .def("offer_heap", &Native::offer)
      .def("allocate_on_host", &Native::allocate_on_host)
      .def("handle_bytes", &Native::handle_bytes)
      .def("check", [](const Native& self) { self.get()->check(); })
      .def("abort", [](const Native& self) { self.get()->abort(); })
      .def("dump",
           [](const Native& self) {
             const std::string text = (WithoutGil(), self.get()->dump());
             return nb::bytes(text.data(), text.size());
           })
      .def(
          "set_mask",
          [](const Native& self, int rank, bool masked, const LaunchTuple& launch) {
            self.get()->set_mask(rank, masked, launch_of(launch));
          },
          no_gil)
      .def(
          "clear_masks",
          [](const Native& self, const LaunchTuple& launch) {
            self.get()->clear_masks(launch_of(launch));
          },
          no_gil)
      .def(
          "read_masks",
          [](const Native& self, const Array& out, const LaunchTuple& launch) {
            self.get()->read_masks(data_of<std::int32_t>(out), launch_of(launch));
          },
          no_gil)
      .def("layout", &Native::layout, no_gil)
      .def("plan", &Native::plan, no_gil)
      .def("await_counts", &Native::await_counts, no_gil)
      .def("dispatch", &Native::dispatch, no_gil)
      .def("combine", &Native::combine, no_gil)
      .def("low_latency_handle_bytes", &Native::low_latency_handle_bytes)
      .def("low_latency_dispatch", &Native::low_latency_dispatch, no_gil)
      .def("low_latency_combine", &Native::low_latency_combine, no_gil)
      .def(
          "receive",
          [](const Native& self, std::uint64_t ticket, const LaunchTuple& launch) {
            self.get()->receive(shuttle::Ticket{ticket}, launch_of(launch));
          },
          no_gil)
      .def(
          "refuse",
          [](const Native& self, std::string_view reason, const LaunchTuple& launch) {
            self.get()->refuse(reason, launch_of(launch));
          },
          no_gil)
      .def(
          "synchronize", [](const Native& self) { self.get()->synchronize(); }, no_gil)
      .def(
          "bytes_between_ranks",
          [](const Native& self) { return self.get()->bytes_between_ranks(); }, no_gil)
      .def(
          "bytes_between_nodes",
          [](const Native& self) { return self.get()->bytes_between_nodes(); }, no_gil);
}
