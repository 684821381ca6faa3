// shuttle_ep._native, the package's private extension. _native.pyi describes it.
#include <bit>
#include <cstddef>

#include "all_gather.hpp"
#include "arguments.hpp"
#include "backend/cuda/executor.hpp"
#include "balance.hpp"
#include "calls.hpp"
#include "open_call.hpp"
#include "pool.hpp"
#include "probe.hpp"
#include "runtime/setup/nodes.hpp"
#include "runtime/setup/settings.hpp"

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

void bind_constants(nb::module_& module) {
  module.attr("MAX_TOKENS") = kMaxTokens;
  module.attr("MAX_LOW_LATENCY_TOKENS") = kMaxLowLatencyTokens;
  module.attr("MAX_LOW_LATENCY_HIDDEN") = kMaxLowLatencyHidden;
  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_TOPK") = kMaxTopK;
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_ALIGNMENT") = kMaxAlignment;
  module.attr("SMALL_BYTES") = kSmallBytes;
}

void bind_startup(nb::module_& module) {
  module.def("find_ranks_per_node", find_ranks_per_node);
  module.def("cuda_is_default", [] { return default_backend() == Backend::kCuda; });
  module.def("default_timeout", [] { return runtime::timeout_from_environment(false); });
  module.def("create_stream", [](int priority) {
    return std::bit_cast<std::uintptr_t>(cuda_backend::create_stream(priority));
  });
  module.def("pool_holds_closed_heaps", pool_holds_closed_heaps);
}

/// At a graph break `torch.compile` calls a nanobind method without its object. It does know the
/// instance methods that pybind11 makes.
void make_instance_methods(const nb::module_& module) {
  const nb::object method = nb::type<Engine>().attr("open");
  for (const nb::handle type : nb::cast<nb::dict>(module.attr("__dict__")).values()) {
    if (!type.is_type()) continue;
    for (const auto [name, member] : nb::cast<nb::dict>(type.attr("__dict__").attr("copy")())) {
      if (member.type().is(method.type()) && !nb::cast<bool>(name.attr("startswith")("__")))
        nb::setattr(type, name, checked(PyInstanceMethod_New(member.ptr())));
    }
  }
}

}  // namespace
}  // namespace shuttle::binding

NB_MODULE(_native, module) {
  using namespace shuttle::binding;  // NOLINT(google-build-using-namespace)

  nb::set_leak_warnings(false);  // Frameworks keep a communicator until the process ends.
  nb::register_exception_translator(translate);
  module.def("raise_again_if_ignored", raise_again_if_ignored);
  bind_constants(module);
  bind_startup(module);
  bind_probe(module);
  bind_arguments(module);
  auto engine = bind_engine(module);
  bind_calls(module, engine);
  bind_balance(module, engine);
  bind_open_call(module, engine);
  make_instance_methods(module);
}
