// Converts the arguments of a balance plan and of its transfers for runtime/calls, and the results
// back.
#include "balance.hpp"

#include "arguments.hpp"
#include "open_call.hpp"
#include "runtime/calls/balance.hpp"
#include "runtime/calls/balance_args.hpp"
#include "torch.hpp"

namespace shuttle::binding {
namespace {

struct BalanceActivities {
  Activity plan{"balance", Collective::kDispatch};
  Activity fetch{"fetch_weights", Collective::kDispatch};
  Activity gradients{"return_gradients", Collective::kCombine};
};

const BalanceActivities& balance_activities() { return looked_up<BalanceActivities>(); }

nb::object plan_balance(Engine& engine, nb::handle ids, nb::handle experts, nb::handle replicas,
                        nb::handle alignment, nb::handle min_rows, nb::handle checksum,
                        nb::handle max_rows, nb::handle launch) {
  return run(engine, balance_activities().plan, launch,
             [&](const runtime::TensorCall& call, CallScope& /*scope*/) {
               const auto plan = runtime::plan_balance(
                   call, ids.ptr(),
                   {.experts = number<int>(runtime::kExpertsLimit, experts),
                    .replicas = number<int>(runtime::kReplicasLimit, replicas),
                    .alignment = number<int>(runtime::kAlignmentLimit, alignment),
                    .min_rows = number(runtime::kMinRowsLimit, min_rows),
                    .max_rows = number_or_none(runtime::kMaxRowsLimit, max_rows),
                    .checksum = number({"the checksum", 0, INT32_MAX - 1}, checksum)});
               return nb::make_tuple(object_of(plan.ids), object_of(plan.experts),
                                     object_of(plan.rows_before), object_of(plan.rows_after),
                                     object_of(plan.memory));
             });
}

nb::object fetch_weights(Engine& engine, nb::handle own, nb::handle memory, int experts,
                         int replicas, nb::handle out, bool backward, nb::handle launch) {
  return run(
      engine, balance_activities().fetch, launch,
      [&](const runtime::TensorCall& call, CallScope& /*scope*/) {
        return nb::borrow(object_of(runtime::fetch_weights(call, {memory.ptr(), experts, replicas},
                                                           own.ptr(), unless_none(out), backward)));
      });
}

nb::object return_gradients(Engine& engine, nb::handle slots, nb::handle own, nb::handle memory,
                            int experts, int replicas, nb::handle launch) {
  return run(engine, balance_activities().gradients, launch,
             [&](const runtime::TensorCall& call, CallScope& /*scope*/) {
               return nb::borrow(object_of(runtime::return_gradients(
                   call, {memory.ptr(), experts, replicas}, slots.ptr(), unless_none(own))));
             });
}

std::int64_t rows_for(int ranks, int ranks_per_node, nb::handle max_tokens, nb::handle topk,
                      nb::handle experts, nb::handle replicas, nb::handle alignment) {
  return runtime::balanced_rows_for(
      {ranks, ranks_per_node, number(runtime::kTokensLimit, max_tokens),
       number<int>(runtime::kTopKLimit, topk), number<int>(runtime::kExpertsLimit, experts),
       number<int>(runtime::kReplicasLimit, replicas),
       number<int>(runtime::kAlignmentLimit, alignment)});
}

}  // namespace

void bind_balance(nb::module_& module, nb::class_<Engine>& engine) {
  module.attr("FETCH_WEIGHTS") = balance_activities().fetch;
  module.attr("RETURN_GRADIENTS") = balance_activities().gradients;
  module.attr("DEFAULT_MIN_ROWS") = kDefaultMinRows;
  module.def("balanced_rows", rows_for, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
             nb::arg().none(), nb::arg().none(), nb::arg().none());
  engine
      .def("plan_balance", plan_balance, any("ids"), any("experts"), any("replicas"),
           any("alignment"), any("min_rows"), any("checksum"), any("max_rows"), nb::arg("launch"))
      .def("fetch_weights", fetch_weights, any("own"), nb::arg("memory"), nb::arg("experts"),
           nb::arg("replicas"), any("out"), nb::arg("backward"), nb::arg("launch"))
      .def("return_gradients", return_gradients, any("slots"), any("own"), nb::arg("memory"),
           nb::arg("experts"), nb::arg("replicas"), nb::arg("launch"))
      .def("balance_words", [](const Engine& self, int experts, int replicas) {
        return self.get()->balance_bytes(experts, replicas) / 4;
      });
}

}  // namespace shuttle::binding
