// Each operation's one call from Python. It converts the arguments for runtime/calls, and the
// results back.
#include "calls.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "arguments.hpp"
#include "open_call.hpp"
#include "results.hpp"
#include "runtime/calls/outputs.hpp"
#include "torch.hpp"

namespace shuttle::binding {
namespace {

using namespace std::string_view_literals;
using nb::handle;
using runtime::TensorCall;

struct Activities {
  Activity layout{"layout"};
  Activity dispatch{"dispatch", Collective::kDispatch};
  Activity combine{"combine", Collective::kCombine};
  Activity low_latency_dispatch{"low-latency dispatch", Collective::kLowLatencyDispatch};
  Activity low_latency_combine{"low-latency combine", Collective::kLowLatencyCombine};
  Activity masks{"masks"};
};

const Activities& activities() { return looked_up<Activities>(); }

Order order_of(bool expert_major) { return expert_major ? Order::kExpertMajor : Order::kRankMajor; }

Quantization quantization_of(handle format) {
  static constexpr auto kNames = [] {  // The first row of the table is None's.
    std::array<std::string_view, protocol::kFormatCount - 1> names;
    for (std::size_t i = 0; i < names.size(); ++i) names[i] = protocol::kFormats[i + 1].name;
    return names;
  }();
  return static_cast<Quantization>(choice("the format", format, kNames).value_or(-1) + 1);
}

std::optional<ScaleLayout> scale_layout_of(handle layout) {
  static constexpr std::array kNames{"column_major"sv, "row_major"sv, "tiled"sv};
  return enumerator<ScaleLayout>("the scale layout", layout, kNames);
}

std::optional<runtime::GateRequest> gate_of(handle gate) {
  if (gate.is_none()) return std::nullopt;
  expect_gate(gate);
  const auto member = [&](int i) { return handle(PyTuple_GET_ITEM(gate.ptr(), i)); };
  return runtime::GateRequest{member(0).ptr(),
                              {nullptr, number<std::uint32_t>(runtime::kGateTargetLimit, member(1)),
                               number_or_none<int>(runtime::kBlockRowsLimit, member(2)).value_or(0),
                               number<int>(runtime::kGateSmsLimit, member(3))}};
}

Overflow overflow_of(handle overflow) {
  static constexpr std::array kNames{"error"sv, "drop"sv};
  return static_cast<Overflow>(choice("overflow", overflow, kNames).value_or(0));
}

nb::object layout(Engine& engine, handle ids, handle experts, handle launch) {
  return run(engine, activities().layout, launch, [&](const TensorCall& call, CallScope& scope) {
    const auto result =
        runtime::layout(call, ids.ptr(), number<int>(runtime::kExpertsLimit, experts));
    return make_result(result, scope.done());
  });
}

nb::object list_experts(Engine& engine, handle map, handle probs, handle launch) {
  return run(engine, activities().dispatch, launch,
             [&](const TensorCall& call, CallScope& /*scope*/) {
               const auto result = runtime::list_experts(call, map.ptr(), unless_none(probs));
               return nb::make_tuple(object_of(result.ids), object_of(result.weights));
             });
}

nb::object spread_weights(Engine& engine, handle weights, handle routes, handle launch) {
  return run(engine, activities().combine, launch,
             [&](const TensorCall& call, CallScope& /*scope*/) {
               return nb::borrow(
                   object_of(runtime::spread_weights(call, weights.ptr(), read_handle(routes))));
             });
}

/// Within an open call, that gives the one event for all of its parts.
nb::object done(const CallScope& scope, handle launch) {
  return scope.launch().wait || nb::isinstance<OpenCall>(launch) ? nb::none() : scope.done();
}

nb::object dispatch(Engine& engine, handle x, handle scales, handle ids, handle weights,
                    handle experts, handle launch, handle expert_major, handle alignment,
                    handle max_rows, handle token_in_rank, handle tokens_per_expert,
                    handle total_counts, bool counts, bool padded_counts, bool source_ends,
                    bool backward, bool clear_spare_rows, handle format, handle global_scale,
                    handle column_major_scales, handle overflow, bool overflowed_here) {
  return run(engine, activities().dispatch, launch, [&](const TensorCall& call, CallScope& scope) {
    runtime::expect(!experts.is_none() && !(ids.is_none() && token_in_rank.is_none()),
                    "there is no routing; pass expert_ids and num_experts, or a handle");
    const auto result = runtime::dispatch(
        call,
        {x.ptr(), unless_none(scales), unless_none(ids), unless_none(weights), backward,
         clear_spare_rows, quantization_of(format), truth(column_major_scales),
         unless_none(global_scale)},
        {number<int>(runtime::kExpertsLimit, experts), order_of(truth(expert_major)),
         number<int>(runtime::kAlignmentLimit, alignment),
         number_or_none(runtime::kMaxRowsLimit, max_rows), unless_none(token_in_rank),
         unless_none(tokens_per_expert), unless_none(total_counts), counts, padded_counts,
         source_ends, overflow_of(overflow), overflowed_here},
        engine.row_guess());
    return make_result(result, done(scope, launch));
  });
}

nb::object dispatch_again(Engine& engine, handle x, handle scales, handle routes, handle launch,
                          handle ids, handle weights, bool backward, bool clear_spare_rows,
                          handle format, handle global_scale, handle column_major_scales) {
  return run(engine, activities().dispatch, launch, [&](const TensorCall& call, CallScope& scope) {
    const auto rows = runtime::dispatch_again(
        call,
        {x.ptr(), unless_none(scales), unless_none(ids), unless_none(weights), backward,
         clear_spare_rows, quantization_of(format), truth(column_major_scales),
         unless_none(global_scale)},
        read_handle(routes));
    return make_result(rows, routes, done(scope, launch));
  });
}

/// The gradients of a combine's rows, of its weights and of its factors. `sums` is that of its
/// result, and `scales` or `weights` that of the weights that it gave.
nb::object combine_backward(Engine& engine, handle sums, handle scales, handle weights,
                            handle routes, handle launch, handle factors, handle x) {
  return run(
      engine, activities().dispatch, launch, [&](const TensorCall& call, CallScope& /*scope*/) {
        const auto rows =
            runtime::dispatch_again(call,
                                    {sums.ptr(), unless_none(scales), nullptr, unless_none(weights),
                                     /*backward=*/true, /*clear_spare_rows=*/true},
                                    read_handle(routes), {factors.ptr(), unless_none(x)});
        return nb::make_tuple(object_of(rows.x),
                              object_of(rows.scales ? rows.scales : rows.weights),
                              object_of(rows.factor_gradients));
      });
}

nb::object combine(Engine& engine, handle x, handle routes, handle weights, handle bias,
                   handle launch, handle order_by, bool backward, handle factors,
                   handle partial_sums, bool node_sums) {
  return run(engine, activities().combine, launch, [&](const TensorCall& call, CallScope& scope) {
    const PartialSums allowed = node_sums ? PartialSums::kAll : PartialSums::kInRanks;
    const auto result = runtime::combine(
        call,
        {x.ptr(), unless_none(weights), biases_of(bias), unless_none(order_by), backward,
         unless_none(factors), truth(partial_sums) ? allowed : PartialSums::kNone},
        read_handle(routes));
    return make_result(result, done(scope, launch));
  });
}

/// `body` gets a call that may only send, and returns its result.
template <typename Body>
nb::object low_latency(Engine& engine, const Activity& activity, handle launch, handle hook,
                       Body body) {
  discard_dropped(engine);
  return run(engine, activity, launch, [&](TensorCall call, CallScope& scope) {
    call.launch.send_only = truth(hook);
    const auto result = body(call, scope);
    return make_result(result, scope.done(), Hook::make(engine, result.pending, scope.launch()));
  });
}

nb::object low_latency_dispatch(Engine& engine, handle x, handle ids, handle experts,
                                handle max_tokens, handle format, handle hook, handle launch,
                                handle total_counts, handle waits, handle global_scale,
                                handle scale_layout, handle scales, handle token_scales) {
  const Activity& activity = activities().low_latency_dispatch;
  return low_latency(
      engine, activity, launch, hook, [&](const TensorCall& call, CallScope& /*scope*/) {
        return runtime::low_latency_dispatch(
            call, {x.ptr(), ids.ptr(), number<int>(runtime::kExpertsLimit, experts),
                   number<int>(runtime::kMaxTokensLimit, max_tokens), quantization_of(format),
                   unless_none(total_counts), unless_none(waits), unless_none(global_scale),
                   scale_layout_of(scale_layout), unless_none(scales), unless_none(token_scales)});
      });
}

nb::object low_latency_combine(Engine& engine, handle x, handle routes, handle weights, handle ids,
                               handle out, handle format, handle hook, handle launch, handle waits,
                               bool marks_incomplete, handle gate) {
  const Activity& activity = activities().low_latency_combine;
  return low_latency(engine, activity, launch, hook, [&](const TensorCall& call, CallScope& scope) {
    const auto gated = gate_of(gate);
    auto result = runtime::low_latency_combine(
        call,
        {x.ptr(), weights.ptr(), unless_none(ids), unless_none(out), unless_none(waits),
         quantization_of(format), marks_incomplete, gated},
        read_low_latency_handle(routes));
    if (gated) {  // The GEMM's stream could otherwise reuse them as soon as the GEMM has ended.
      scope.keep_foreign(x);
      scope.keep_foreign(object_of(gated->counters));
    }
    return result;
  });
}

void set_mask(Engine& engine, handle rank, handle masked) {
  run(engine, activities().masks, nb::none(), [&](const TensorCall& call, CallScope& /*scope*/) {
    const int peer = number<int>({"the rank", 0, call.communicator.ranks() - 1}, rank);
    const bool value = truth(masked);
    call.unlocked([&] { call.communicator.set_mask(peer, value, call.launch); });
  });
}

template <void (Communicator::*kClear)(const Launch&)>
void clear_masks(Engine& engine) {
  discard_dropped(engine);  // Or they would mask their absent ranks again, later.
  run(engine, activities().masks, nb::none(), [&](const TensorCall& call, CallScope& /*scope*/) {
    call.unlocked([&] { (call.communicator.*kClear)(call.launch); });
  });
}

nb::object read_masks(Engine& engine, handle out) {
  return run(engine, activities().masks, nb::none(),
             [&](const TensorCall& call, CallScope& /*scope*/) {
               return nb::borrow(object_of(runtime::read_masks(call, unless_none(out))));
             });
}

/// For each output's name, the names of its sizes and its dtype, or None for its input's.
nb::dict output_specs() {
  nb::dict specs;
  for (const runtime::OutputSpec* spec : runtime::outputs::kOfOperators) {
    nb::list dims;
    for (const runtime::Dim& dim : spec->dims) {
      if (dim.name != nullptr) dims.append(dim.name);
    }
    const bool own = spec->dtype != runtime::outputs::kLikeInput;
    specs[spec->name] = nb::make_tuple(dims, own ? torch().dtype(spec->dtype) : handle(Py_None));
  }
  return specs;
}

/// For each format's name: the bits of a value, the channels of a group and the bytes of a scale.
nb::dict formats() {
  nb::dict all;
  for (const protocol::Format& format : std::span(protocol::kFormats).subspan(1))
    all[format.name] = nb::make_tuple(format.element_bits, format.group, format.stored_scale_bytes);
  return all;
}

void bind_activities(nb::module_& module) {
  nb::class_<Activity>(module, "Activity")
      .def(
          "__init__",
          [](Activity* self, std::string name, const Activity* like) {
            new (self) Activity{std::move(name), like == nullptr ? std::nullopt : like->collective};
          },
          nb::arg("name"), optional("like"))
      .def_ro("name", &Activity::name);
  module.attr("LAYOUT") = activities().layout;
  module.attr("DISPATCH") = activities().dispatch;
  module.attr("COMBINE") = activities().combine;
  module.attr("LOW_LATENCY_DISPATCH") = activities().low_latency_dispatch;
  module.attr("LOW_LATENCY_COMBINE") = activities().low_latency_combine;
}

}  // namespace

void bind_calls(nb::module_& module, nb::class_<Engine>& engine) {
  bind_activities(module);
  engine.def("layout", layout, any("ids"), any("experts"), optional("launch"))
      .def("list_experts", list_experts, any("routing_map"), any("probs"), optional("launch"))
      .def("spread_weights", spread_weights, any("weights"), any("routes"), optional("launch"))
      .def("dispatch", dispatch, any("x"), any("scales"), any("ids"), any("weights"),
           any("experts"), optional("launch"), nb::kw_only(), any("expert_major") = false,
           any("alignment") = 1, optional("max_rows"), optional("token_in_rank"),
           optional("tokens_per_expert"), optional("total_counts"), nb::arg("counts") = true,
           nb::arg("padded_counts") = false, nb::arg("source_ends") = false,
           nb::arg("backward") = false, nb::arg("clear_spare_rows") = false, optional("format"),
           optional("global_scale"), any("column_major_scales") = false, optional("overflow"),
           nb::arg("overflowed_here") = false)
      .def("dispatch_again", dispatch_again, any("x"), any("scales"), any("routes"),
           optional("launch"), nb::kw_only(), optional("ids"), optional("weights"),
           nb::arg("backward") = false, nb::arg("clear_spare_rows") = false, optional("format"),
           optional("global_scale"), any("column_major_scales") = false)
      .def("combine_backward", combine_backward, nb::arg("sums"), any("scales"), any("weights"),
           nb::arg("routes"), nb::arg("launch"), nb::arg("factors"), any("x"))
      .def("combine", combine, any("x"), any("routes"), any("weights"), any("bias"),
           optional("launch"), nb::kw_only(), optional("order_by"), nb::arg("backward") = false,
           optional("factors"), any("partial_sums") = true, nb::arg("node_sums") = true)
      .def("low_latency_dispatch", low_latency_dispatch, any("x"), any("ids"), any("experts"),
           any("max_tokens"), optional("format"), any("hook") = false, optional("launch"),
           optional("total_counts"), optional("waits"), optional("global_scale"),
           optional("scale_layout"), optional("scales"), optional("token_scales"))
      .def("low_latency_combine", low_latency_combine, any("x"), any("routes"), any("weights"),
           any("ids"), any("out"), any("format"), any("hook"), optional("launch"),
           optional("waits"), nb::arg("marks_incomplete") = false, optional("gate"))
      .def("set_mask", set_mask, any("rank"), any("masked"))
      .def("clear_masks", clear_masks<&Communicator::clear_masks>)
      .def("rejoin", clear_masks<&Communicator::rejoin>)
      .def("read_masks", read_masks, optional("out"))
      .def("route_words", [](const Engine& self, std::int64_t tokens, int experts, int topk,
                             bool expert_major) {
        return runtime::route_words(*self.get(), tokens, experts, topk, order_of(expert_major));
      });
  Hook::bind(module);

  module.attr("FORMATS") = formats();
  module.attr("MAX_ROWS") = runtime::kRowsLimit.max;
  module.attr("ROUTE_STEP") = runtime::kRouteStep;
  module.def("output_specs", output_specs);
  module.def("worst_case_rows", [](int ranks, std::int64_t max_tokens, int experts, int topk,
                                   bool expert_major, int alignment) {
    return runtime::worst_case_rows(ranks, max_tokens, experts, topk, order_of(expert_major),
                                    alignment);
  });
}

}  // namespace shuttle::binding
