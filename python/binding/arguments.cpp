#include "arguments.hpp"

#include <nanobind/stl/optional.h>

#include <array>
#include <string>

#include "call_scope.hpp"
#include "net/registry.hpp"
#include "runtime/setup/settings.hpp"
#include "torch.hpp"
#include "torch_tensors.hpp"

namespace shuttle::binding {
namespace {

using namespace std::string_view_literals;
using runtime::Limit;

// In the order of the C++ API's.
constexpr std::array kTopologies{"mesh"sv, "rails"sv};

[[noreturn]] void reject(const char* name, nb::handle value, std::string_view remedy) {
  throw BadArgument(concat(name, " is ", text_of(nb::repr(value)), "; ", remedy));
}

std::optional<bool> flag(const char* name, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  if (!nb::isinstance<nb::bool_>(value)) reject(name, value, "pass True or False");
  return truth(value);
}

std::optional<bool> truth_or_none(nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional(truth(value));
}

std::optional<std::string> nic_names(nb::handle value) {
  if (value.is_none()) return std::nullopt;
  if (!nb::isinstance<nb::str>(value) || !truth(value) || !truth(value.attr("isprintable")()))
    reject("nic", value, "pass a name, or several with commas between them");
  return text_of(value);
}

NetworkOptions network_options(const nb::kwargs& given) {
  const auto get = [&](const char* name) { return given.get(name, nb::none()); };
  return {.ranks_per_node =
              number_or_none<int>({"ranks_per_node", 1, kMaxRanks}, get("ranks_per_node")),
          .topology = enumerator<Topology>("the topology", get("topology"), kTopologies),
          .network = enumerator<Network>("the network", get("network"), transport::network_names()),
          .eager = flag("eager", get("eager")),
          .nic = nic_names(get("nic")),
          .service_level = number_or_none<int>({"the service level", 0, 15}, get("service_level")),
          .host_staging = flag("host_staging", get("host_staging"))};
}

/// What is None or left out comes from the environment.
void make_options(Options* self, const nb::kwargs& given) {
  const auto get = [&](const char* name) { return given.get(name, nb::none()); };
  const auto heap = number_or_none({"the heap's size", 0, INT64_MAX}, get("heap_bytes"));
  const nb::object timeout = get("timeout");
  new (self) Options{.heap_bytes = heap ? *heap : runtime::heap_bytes_from_environment(),
                     .staging_bytes = number<std::size_t>({"the staging size", 0, INT64_MAX},
                                                          given.get("staging_bytes", nb::int_(0))),
                     .timeout_seconds = timeout.is_none()
                                            ? std::nullopt
                                            : std::optional(nb::cast<double>(nb::float_(timeout))),
                     .allow_mnnvl = truth_or_none(get("allow_mnnvl")),
                     .network = network_options(given),
                     .masks = truth(get("masks")),
                     .exit_on_graph_fault = truth_or_none(get("exit_on_graph_fault")),
                     .async_errors = truth_or_none(get("async_errors")),
                     .defer_heap = truth(get("defer_heap")),
                     .peer_access = flag("peer_access", get("peer_access"))};
}

std::size_t size_staging(nb::handle ranks, nb::handle max_tokens, nb::handle hidden,
                         nb::handle topk, nb::handle dtype, nb::handle masks, nb::handle experts,
                         const nb::kwargs& network) {
  try {
    const auto type = static_cast<Type>(torch().dtype_of(dtype));
    if (type > Type::kFloat32) reject("dtype", dtype, "pass bfloat16, float16 or float32");
    return staging_bytes(
        {number<int>(runtime::kRanksLimit, ranks),
         number<int>(runtime::kMaxTokensLimit, max_tokens),
         number(runtime::kLowLatencyHiddenLimit, hidden), number<int>(runtime::kTopKLimit, topk),
         type, network_options(network), truth(masks),
         number_or_none<int>(runtime::kExpertsLimit, experts).value_or(kMaxExperts)});
  } catch (const BadArgument& error) {
    throw Error(ErrorCode::kInvalidArgument, -1, concat("shuttle: staging size: ", error.what()));
  }
}

}  // namespace

std::int64_t checked_number(const Limit& limit, nb::handle value) {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid()) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
    PyErr_Clear();
    reject(limit.name, value, "pass an integer");
  }
  int overflow = 0;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(index.ptr(), &overflow);
  if (overflow != 0) limit.reject(text_of(index));
  return limit.check(number);
}

std::optional<int> choice(const char* name, nb::handle value,
                          std::span<const std::string_view> choices) {
  if (value.is_none()) return std::nullopt;
  const auto count = static_cast<int>(choices.size());
  for (int i = 0; i < count && nb::isinstance<nb::str>(value); ++i) {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): they are literals.
    if (PyUnicode_CompareWithASCIIString(value.ptr(), choices[i].data()) == 0) return i;
  }
  std::string remedy = "pass ";
  for (int i = 0; i < count; ++i)
    remedy += concat(i == 0 ? "" : i + 1 < count ? ", " : " or ", "'", choices[i], "'");
  reject(name, value, remedy + ", or None");
}

std::array<runtime::Object, 2> biases_of(nb::handle bias) {
  if (!nb::isinstance<nb::tuple>(bias) && !nb::isinstance<nb::list>(bias))
    return {unless_none(bias), nullptr};
  const auto count = static_cast<std::size_t>(PySequence_Fast_GET_SIZE(bias.ptr()));
  runtime::expect(count <= 2, "there are ", count, " biases; pass at most two");
  std::array<runtime::Object, 2> biases{};
  for (std::size_t i = 0; i < count; ++i)
    biases[i] = unless_none(PySequence_Fast_GET_ITEM(bias.ptr(), i));
  return biases;
}

void bind_arguments(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def("__init__", make_options)
      .def_rw("heap_bytes", &Options::heap_bytes)
      .def_ro("defer_heap", &Options::defer_heap)
      .def_ro("masks", &Options::masks);
  nb::class_<LaunchOptions>(module, "Launch")
      .def(nb::init<nb::object, nb::object, nb::object, nb::object>(), nb::kw_only(),
           optional("after"), any("wait") = true, any("allocate_on_comm_stream") = false,
           optional("sms"));
  module.def("staging_bytes", size_staging, any("ranks"), any("max_tokens"), any("hidden"),
             any("topk"), any("dtype"), any("masks"), any("experts"), nb::arg("network"));
  module.def(
      "checked_number",
      [](const char* name, nb::handle value, std::int64_t min, std::int64_t max) {
        return checked_number({name, min, max}, value);
      },
      nb::arg("name"), any("value"), nb::arg("min"), nb::arg("max"));
}

}  // namespace shuttle::binding
