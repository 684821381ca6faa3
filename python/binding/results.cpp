#include "results.hpp"

#include <nanobind/stl/vector.h>

#include <initializer_list>

#include "arguments.hpp"
#include "torch.hpp"
#include "torch_tensors.hpp"

namespace shuttle::binding {
namespace {

struct Classes {
  static nb::handle find(const char* name) { return module_member("shuttle_ep._results", name); }

  nb::handle routes = find("Routes");
  nb::handle handle = find("Handle");
  nb::handle gate = find("Gate");
  nb::handle layout = find("Layout");
  nb::handle dispatched = find("Dispatched");
  nb::handle combined = find("Combined");
  nb::handle low_latency_handle = find("LowLatencyHandle");
  nb::handle low_latency_dispatched = find("LowLatencyDispatched");
  nb::handle low_latency_combined = find("LowLatencyCombined");
};

const Classes& classes() { return looked_up<Classes>(); }

struct Field {
  nb::handle name;
  nb::handle value;
};

/// What a dataclass's `__init__` does, without its frame. So every field must be given.
nb::object make(nb::handle type, std::initializer_list<Field> fields) {
  nb::object made = checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
  for (const Field& field : fields) nb::setattr(made, field.name, field.value);
  return made;
}

void expect_handle(nb::handle handle, nb::handle type, const char* call) {
  if (nb::isinstance(handle, type)) return;
  throw BadArgument(concat("the handle is a ", type_name_of(handle), "; pass ", call, "'s own"));
}

int member(nb::handle handle, nb::handle name) { return nb::cast<int>(handle.attr(name)); }

}  // namespace

runtime::TensorHandle read_handle(nb::handle handle) {
  expect_handle(handle, classes().routes, "dispatch");
  const int alignment = member(handle, "_alignment"_name);
  return {nb::getattr(handle, "_memory"_name).ptr(),
          unless_none(nb::getattr(handle, "_token_rows"_name)),
          number(runtime::kTokensLimit, handle.attr("tokens"_name)),
          number(runtime::kRowsLimit, handle.attr("rows"_name)),
          member(handle, "_experts"_name),
          member(handle, "_topk"_name),
          alignment == 0 ? Order::kRankMajor : Order::kExpertMajor,
          std::max(alignment, 1),
          truth(handle.attr("_has_spare_rows"_name)),
          member(handle, "_padding"_name)};
}

runtime::LowLatencyTensorHandle read_low_latency_handle(nb::handle handle) {
  expect_handle(handle, classes().low_latency_handle, "low-latency dispatch");
  return {nb::getattr(handle, "_memory"_name).ptr(), member(handle, "_tokens"_name),
          member(handle, "_max_tokens"_name), member(handle, "_experts"_name),
          member(handle, "_topk"_name)};
}

void expect_gate(nb::handle gate) {
  if (nb::isinstance(gate, classes().gate)) return;
  throw BadArgument(concat("the gate is a ", type_name_of(gate), "; pass a shuttle_ep.Gate"));
}

nb::object make_result(const runtime::LayoutResult& result, nb::handle done) {
  return make(classes().layout, {{"tokens_per_rank"_name, object_of(result.tokens_per_rank)},
                                 {"tokens_per_node"_name, object_of(result.tokens_per_node)},
                                 {"tokens_per_expert"_name, object_of(result.tokens_per_expert)},
                                 {"token_in_rank"_name, object_of(result.token_in_rank)},
                                 {"done"_name, done}});
}

nb::object make_result(const runtime::DispatchResult& result, nb::handle done) {
  const runtime::TensorHandle& routes = result.handle;
  const nb::object handle =
      make(classes().handle,
           {{"_memory"_name, object_of(routes.routes)},
            {"_token_rows"_name, object_of(routes.token_rows)},
            {"tokens"_name, nb::int_(routes.tokens)},
            {"rows"_name, nb::int_(routes.rows)},
            {"_experts"_name, nb::int_(routes.experts)},
            {"_topk"_name, nb::int_(routes.topk)},
            {"_alignment"_name, nb::int_(routes.order == Order::kRankMajor ? 0 : routes.alignment)},
            {"_has_spare_rows"_name, nb::bool_(routes.has_spare_rows)},
            {"_padding"_name, nb::int_(routes.padding)},
            {"source_tokens"_name, object_of(result.received.source_tokens)},
            {"counts"_name, object_of(result.counts)},
            {"host_counts"_name, routes.has_spare_rows ? nb::none() : nb::cast(result.host_counts)},
            {"overflowed"_name, object_of(result.overflowed)},
            {"_overflowed_here"_name, object_of(result.overflowed_here)},
            {"_padded_counts"_name, object_of(result.padded_counts)},
            {"_source_ends"_name, object_of(result.source_ends)}});
  return make_result(result.received, handle, done);
}

nb::object make_result(const runtime::ReceivedRows& rows, nb::handle handle, nb::handle done) {
  return make(classes().dispatched, {{"x"_name, object_of(rows.x)},
                                     {"scales"_name, object_of(rows.scales)},
                                     {"expert_ids"_name, object_of(rows.ids)},
                                     {"weights"_name, object_of(rows.weights)},
                                     {"handle"_name, handle},
                                     {"done"_name, done}});
}

nb::object make_result(const runtime::CombineResult& result, nb::handle done) {
  return make(classes().combined, {{"x"_name, object_of(result.x)},
                                   {"weights"_name, object_of(result.weights)},
                                   {"done"_name, done}});
}

nb::object make_result(const runtime::LowLatencyDispatchResult& result, nb::handle done,
                       nb::handle hook) {
  const runtime::LowLatencyTensorHandle& routes = result.handle;
  const nb::object handle =
      make(classes().low_latency_handle, {{"_memory"_name, object_of(routes.routes)},
                                          {"_tokens"_name, nb::int_(routes.tokens)},
                                          {"_max_tokens"_name, nb::int_(routes.max_tokens)},
                                          {"_experts"_name, nb::int_(routes.experts)},
                                          {"_topk"_name, nb::int_(routes.topk)},
                                          {"_local_experts"_name, nb::int_(result.x.shape[0])}});
  return make(classes().low_latency_dispatched,
              {{"x"_name, object_of(result.x)},
               {"scales"_name, object_of(result.scales)},
               {"token_scales"_name, object_of(result.token_scales)},
               {"counts"_name, object_of(result.counts)},
               {"source_tokens"_name, object_of(result.source_tokens)},
               {"runs"_name, object_of(result.runs)},
               {"handle"_name, handle},
               {"done"_name, done},
               {"_hook"_name, hook}});
}

nb::object make_result(const runtime::LowLatencyCombineResult& result, nb::handle done,
                       nb::handle hook) {
  return make(classes().low_latency_combined, {{"x"_name, object_of(result.x)},
                                               {"incomplete"_name, object_of(result.incomplete)},
                                               {"done"_name, done},
                                               {"_hook"_name, hook}});
}

}  // namespace shuttle::binding
