// shuttle_ep._native: the C++ API over DLPack tensors. It is private; _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <cstddef>
#include <functional>
#include <string>

#include "all_gather.hpp"
#include "backend/cpu/sum.hpp"
#include "backend/cuda/add_parts.hpp"
#include "backend/cuda/executor.hpp"
#include "doctor.hpp"
#include "errors.hpp"
#include "native.hpp"
#include "pool.hpp"
#include "runtime/setup/nodes.hpp"
#include "runtime/setup/settings.hpp"

namespace nb = nanobind;

namespace shuttle::binding {
namespace {

/// Collective: the nodes that a communicator of these ranks would find.
int find_ranks_per_node(int rank, int ranks, const nb::callable& gather) {
  const AllGather all_gather = all_gather_of(gather);
  try {
    return runtime::find_ranks_per_node(transport::Bootstrap(rank, ranks, all_gather));
  } catch (const transport::StartupFailure& error) {
    throw Error(ErrorCode::kSystem, error.culprit(),
                concat("shuttle: rank ", rank, ": finding the nodes: on rank ", error.culprit(),
                       ": ", error.what()));
  }
}

/// For a function that needs no communicator.
template <typename Action>
auto outside_a_group(Action action) {
  try {
    return action();
  } catch (const Failure& error) {
    throw Error(ErrorCode::kSystem, -1, concat("shuttle: ", error.what()));
  }
}

/// `rows` has the same number for each row of `sums`. Without a stream they are on the CPU.
void add_parts(const Array& rows, const MaybeArray& bias0, const MaybeArray& bias1,
               const Array& sums, std::optional<Address> stream) {
  if (sums.rows == 0) return;
  const protocol::throughput::Parts parts{
      type_of(sums),
      sums.rows,
      sums.columns * item_bytes(sums),
      static_cast<int>(rows.rows / sums.rows),
      {data_of<const std::byte>(bias0), data_of<const std::byte>(bias1)},
      static_cast<const std::byte*>(rows.data),
      static_cast<std::byte*>(sums.data)};
  if (stream) {
    cuda_backend::add_parts(parts, std::bit_cast<Stream>(*stream));
  } else {
    cpu::add_parts(parts);
  }
}

}  // namespace
}  // namespace shuttle::binding

NB_MODULE(_native, module) {
  using namespace shuttle::binding;  // NOLINT(google-build-using-namespace)
  using shuttle::Backend;
  using shuttle::Communicator;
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
  module.attr("ROWS_WORD") =
      offsetof(shuttle::protocol::throughput::Summary, rows_in) / sizeof(std::int32_t);
  bind_doctor(module);
  module.def("is_ready", is_ready);
  module.def("add_parts", add_parts, no_gil);
  module.def("describe_tensors_by", Description::set_source);
  module.def("find_ranks_per_node", find_ranks_per_node);
  module.def("cuda_is_default", [] { return shuttle::default_backend() == Backend::kCuda; });
  module.def("default_timeout", [] {
    return outside_a_group([] { return shuttle::runtime::timeout_from_environment(false); });
  });
  module.def("default_heap_bytes",
             [] { return outside_a_group(shuttle::runtime::heap_bytes_from_environment); });
  module.def("create_stream", [](int priority) {
    return outside_a_group(
        [&] { return std::bit_cast<Address>(shuttle::cuda_backend::create_stream(priority)); });
  });
  module.def("raise_again_if_ignored", raise_again_if_ignored);
  module.def("pool_holds_closed_heaps", pool_holds_closed_heaps);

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
                    std::optional<bool>, std::optional<bool>>())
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
      .def("inherited", [](const Native& self) { return self.get()->inherited(); })
      .def("check", [](const Native& self) { self.use(std::mem_fn(&Communicator::check)); })
      .def("failure_known", &Native::failure_known)
      .def("abort", &Native::abort)
      .def("dump",
           [](const Native& self) {
             const std::string text = (WithoutGil(), self.get()->dump());
             return nb::bytes(text.data(), text.size());
           })
      .def(
          "set_mask",
          [](const Native& self, int rank, bool masked, const LaunchTuple& launch) {
            self.use([&](Communicator& open) { open.set_mask(rank, masked, launch_of(launch)); });
          },
          no_gil)
      .def(
          "clear_masks",
          [](const Native& self, const LaunchTuple& launch) {
            self.use([&](Communicator& open) { open.clear_masks(launch_of(launch)); });
          },
          no_gil)
      .def(
          "rejoin",
          [](const Native& self, const LaunchTuple& launch) {
            self.use([&](Communicator& open) { open.rejoin(launch_of(launch)); });
          },
          no_gil)
      .def(
          "read_masks",
          [](const Native& self, const Array& out, const LaunchTuple& launch) {
            self.use([&](Communicator& open) {
              open.read_masks(data_of<std::int32_t>(out), launch_of(launch));
            });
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
          [](const Native& self, std::uint64_t ticket, bool wanted, const LaunchTuple& launch) {
            const auto complete = wanted ? &Communicator::receive : &Communicator::discard;
            self.call([&](Communicator& open) {
              (open.*complete)(shuttle::Ticket{ticket}, launch_of(launch));
            });
          },
          no_gil)
      .def(
          "refuse",
          [](const Native& self, std::string_view reason, std::uint8_t call,
             const LaunchTuple& launch) {
            self.use([&](Communicator& open) {
              open.refuse(reason, launch_of(launch), shuttle::Collective{call});
            });
          },
          no_gil)
      .def(
          "wait_for_calls",
          [](const Native& self) { self.use(std::mem_fn(&Communicator::wait_for_calls)); }, no_gil)
      .def(
          "synchronize",
          [](const Native& self) { self.use(std::mem_fn(&Communicator::synchronize)); }, no_gil)
      .def(
          "bytes_between_ranks",
          [](const Native& self) { return self.get()->bytes_between_ranks(); }, no_gil)
      .def(
          "bytes_between_nodes",
          [](const Native& self) { return self.get()->bytes_between_nodes(); }, no_gil);
}
