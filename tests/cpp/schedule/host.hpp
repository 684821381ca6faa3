// One rank's caller. Like a GPU's host it goes on after a fault, and like any caller it overwrites
// its inputs as soon as it may.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/calls/balance_args.hpp"
#include "runtime/calls/in_flight.hpp"
#include "runtime/calls/throughput_args.hpp"
#include "schedule/blocks.hpp"
#include "schedule/expert_reference.hpp"
#include "schedule/group.hpp"
#include "schedule/producer.hpp"
#include "schedule/result.hpp"

namespace shuttle::test::schedule {

class Host {
 public:
  Host(const Scenario& scenario, Scheduler& scheduler, Group& group, int rank)
      : scenario_(scenario),
        scheduler_(scheduler),
        group_(group),
        context_(group.contexts[rank]),
        rank_(rank),
        random_(scenario.seed * 64 + rank),
        heap_(context_.heaps[context_.local_rank()], Group::kHeapBytes),
        hook_percent_(random_.pick({30, 90, 100})),
        mask_(scenario.ranks) {}

  void run() {
    for (const Call& call : scenario_.calls) {
      if (scenario_.skips(rank_, call)) continue;
      receive_before(call);
      const Reference reference(scenario_, call, rank_);
      if (call.kind == Call::kPlan) plan(call, reference);
      if (call.kind == Call::kDispatch) dispatch(call, reference);
      if (call.kind == Call::kCombine) combine(call, reference);
      if (call.kind == Call::kLowLatencyDispatch) low_latency_dispatch(call, reference);
      if (call.kind == Call::kLowLatencyCombine) low_latency_combine(call, reference);
      if (scenario_.balance) balance_call(call, *scenario_.balance);
      if (call.kind == Call::kUnmask) unmask();
      if (call.kind == Call::kBarrierAndUnmask) barrier_and_unmask();
    }
    receive_all();
  }

 private:
  using IfFailed = Result::IfFailed;
  using Results = std::vector<Result>;

  /// What a batch's first call leaves for its later ones.
  struct Routed {
    Handle handle;
    LowLatencyHandle low_latency;
    ExpertIds ids;
    std::vector<Row> rows;
  };

  /// A low-latency call that has been sent.
  struct Sent {
    const Call* call;
    Ticket ticket;
    std::function<Results()> results;
  };

  Array blank(std::size_t words, bool may_share = false) {
    Arena& arena = may_share && random_.percent(scenario_.heap_percent) ? heap_ : group_.memory;
    auto* start = reinterpret_cast<std::int32_t*>(arena.take(4 * (words + kGuardWords), 16));
    std::fill_n(start, words + kGuardWords, kUnwritten);
    return {start, words};
  }

  Array input(const Words& words, bool may_share = false) {
    const Array array = blank(words.size(), may_share);
    std::ranges::copy(words, array.begin());
    return array;
  }

  static float* floats(Array array) { return reinterpret_cast<float*>(array.data()); }
  static void overwrite(Array array) { std::ranges::fill(array, as_float(-7)); }

  void launch(const backend::Task& task) {
    group_.executors[rank_]->run(context_, task, {}, random_.pick({1, 2, 2, 3, 4}));
  }

  /// Ranks need not agree on whether the handshake has a launch of its own.
  void transfer(auto args) {
    if (random_.percent(30)) args.part = protocol::throughput::Part::kAfterHandshake;
    launch(args);
  }

  void check(const Call& call, const Results& results) {
    const protocol::HostStatus& host_status = *context_.host_status;
    const bool has_fault = host_status.failed.word != 0;
    const bool may_fail =
        (scheduler_.has_stopped_a_rank() || (scenario_.quitter >= 0 && !passed_barrier_)) &&
        scheduler_.now_ns() >= kTimeoutNanos && !restored_;
    if (!may_fail && std::ranges::max(mask_) != 0) {
      fail(concat("rank ", rank_, ", ", call.name(), ": a needless mask"));
    }
    if (has_fault &&
        (!may_fail || scenario_.masks || host_status.fault.cause != protocol::Cause::kTimeout)) {
      fail(concat("rank ", rank_, ", ", call.name(), ": a needless fault, of cause ",
                  static_cast<int>(host_status.fault.cause), " with culprit ",
                  host_status.fault.culprit));
    }
    check_results(rank_, call, results, has_fault);
  }

  /// A late peer may still write its rows to an output in the heap.
  Result output(const char* name, const Words& exact, bool may_share = false) {
    const Array array = blank(exact.size(), may_share);
    const bool shared = group_.heaps[rank_].offset_of(array.data(), 1) != protocol::kNotInHeap;
    return {name, array, exact, shared ? IfFailed::kPoisonOrExact : IfFailed::kPoison};
  }

  ExpertIds store_ids(const Batch& batch) {
    return {input(batch.ids[rank_]).data(), Type::kInt32, batch.topk};
  }

  const float* global_scale(const Call& call) {
    if (call.quantization != Quantization::kNvFp4) return nullptr;
    return floats(input({std::bit_cast<std::int32_t>(Reference::kGlobalScale)}));
  }

  // Throughput calls.

  void plan(const Call& call, const Reference& reference) {
    const Batch& batch = scenario_.batches[call.batch];
    Routed& routed = routed_[call.batch];
    routed.ids = store_ids(batch);
    routed.rows = reference.rows(mask_);
    Routing routing{.tokens = batch.tokens(rank_),
                    .experts = batch.experts,
                    .ids = routed.ids,
                    .order = batch.expert_major ? Order::kExpertMajor : Order::kRankMajor,
                    .alignment = batch.alignment};
    if (batch.max_rows.contains(rank_)) {
      routing.max_rows = batch.max_rows.at(rank_);
      routing.overflow = Overflow::kDrop;
      routed.rows.resize(batch.max_rows.at(rank_));  // The spare ones are cleared, like padding.
    }
    const Array overflowed = input({0});
    routing.overflowed = reinterpret_cast<bool*>(overflowed.data());
    const auto bytes =
        protocol::throughput::Routes::at(nullptr, runtime::route_shape(context_, routing)).bytes;
    routed.handle = {.memory = blank(bytes / 4).data(),
                     .tokens = routing.tokens,
                     .experts = batch.experts,
                     .topk = batch.topk,
                     .order = routing.order,
                     .alignment = batch.alignment,
                     .rows = std::ssize(routed.rows),
                     .token_rows = blank(routed.rows.size() * batch.topk).data()};
    const protocol::throughput::PlanArgs args =
        runtime::plan_task(context_, routing, routed.handle.memory);
    launch(args);
    const Words counts = reference.counts(mask_);
    const Array found = input({args.routes.counts, args.routes.counts + counts.size()});
    check(call,
          {{"the counts", found, counts, IfFailed::kZeros},
           {"overflowed", overflowed, {batch.kept_ids == batch.ids ? 0 : 1}, IfFailed::kAnything}});
  }

  void dispatch(const Call& call, const Reference& reference) {
    const Routed& routed = routed_[call.batch];
    const int columns = call.extras ? Reference::kScaleColumns : 0;
    const bool with_ids = routed.handle.order == Order::kRankMajor;
    const bool quantizes = call.quantization != Quantization::kNone;
    const bool by_column = (call.extras || quantizes) && random_.percent(30);
    const Reference::Payload arrives = reference.received_payload(routed.rows, 0);
    const Results results{
        output("x", arrives.x, true),
        output("the scales",
               by_column ? transposed(arrives.scales, routed.rows.size()) : arrives.scales, true),
        output("the ids", with_ids ? reference.received_ids(routed.rows) : Words()),
        output("the weights", reference.received_weights(routed.rows)),
        output("the sources", Reference::sources(routed.rows, -1)),
        output("the factors' gradients",
               call.factors ? reference.factor_gradients(routed.rows) : Words())};

    const Array x = input(reference.sent_payload());
    const Array scales = input(reference.payload(reference.tokens(), columns, 0));
    DispatchInput in{.x = x.data(),
                     .hidden = call.hidden,
                     .type = quantizes ? Type::kBFloat16 : Type::kFloat32,
                     .weights = floats(input(reference.token_weights())),
                     .quantization = call.quantization,
                     .global_scale = global_scale(call)};
    if (call.extras) in.scales = Scales{scales.data(), Type::kFloat32, columns, columns};
    if (with_ids) in.ids = routed.ids;
    DispatchOutput out{results[0].array.data(),
                       call.extras || quantizes ? results[1].array.data() : nullptr,
                       results[2].array.data(), floats(results[3].array), results[4].array.data()};
    out.clear_spare_rows = true;
    if (by_column) out.scale_column_stride = routed.handle.rows;
    if (call.factors) {
      out.factors = {floats(input(reference.factors(routed.rows))),
                     input(reference.combined_rows(routed.rows)).data(), floats(results[5].array)};
    }
    transfer(runtime::dispatch_task(context_, group_.heaps[rank_], routed.handle, in, out));
    overwrite(x);
    overwrite(scales);
    check(call, results);
  }

  void combine(const Call& call, const Reference& reference) {
    const Routed& routed = routed_[call.batch];
    const Words sums = reference.sums(mask_);
    const Words summed_weights = call.extras ? reference.summed_weights() : Words();
    const Results results{{"x", blank(sums.size()), sums},
                          {"the weights", blank(summed_weights.size()), summed_weights}};
    const Array x = input(reference.answers(routed.rows), true);
    const Array weights = input(reference.answer_weights(routed.rows));
    CombineInput in{
        .x = x.data(), .hidden = call.hidden, .type = Type::kFloat32, .topk = routed.handle.topk};
    if (call.extras) in.weights = floats(weights);
    const Array factors = input(reference.factors(routed.rows));
    if (call.factors) in.factors = floats(factors);
    in.partial_sums = call.partial_sums;
    transfer(runtime::combine_task(context_, group_.heaps[rank_], routed.handle, in,
                                   {results[0].array.data(), floats(results[1].array)}));
    overwrite(x);
    overwrite(weights);
    overwrite(factors);
    check(call, results);
  }

  // A balance plan and its transfers.

  void balance_call(const Call& call, const BalanceCase& plan) {
    if (call.kind == Call::kPlanBalance) plan_balance(call, plan);
    if (call.kind == Call::kFetchWeights) fetch_weights(call, {plan, call, rank_});
    if (call.kind == Call::kReturnGradients) return_gradients(call, {plan, call, rank_});
  }

  void plan_balance(const Call& call, const BalanceCase& plan) {
    const BalanceSpec& spec = plan.spec;
    const auto narrow = [](const auto& values) { return Words(values.begin(), values.end()); };
    const auto wide = [](const auto& values) { return from_bytes<std::int32_t>(to_bytes(values)); };
    const Results results{output("the ids", narrow(plan.physical_ids[rank_])),
                          output("the slots' experts", plan.slot_experts),
                          output("the rows before", wide(plan.rows_before)),
                          output("the rows after", wide(plan.rows_after))};
    const Array ids = input(narrow(plan.ids[rank_]));
    balance_ = {blank(runtime::balance_bytes(context_, spec.experts, spec.replicas) / 4).data(),
                spec.experts, spec.replicas};
    launch(runtime::balance_task(context_,
                                 {{ids.data(), Type::kInt32, spec.topk},
                                  spec.tokens[rank_],
                                  spec.experts,
                                  spec.replicas,
                                  spec.alignment,
                                  spec.min_rows,
                                  spec.max_rows},
                                 balance_.memory,
                                 {results[0].array.data(), results[1].array.data(),
                                  reinterpret_cast<std::int64_t*>(results[2].array.data()),
                                  reinterpret_cast<std::int64_t*>(results[3].array.data())}));
    overwrite(ids);
    check(call, results);
  }

  void fetch_weights(const Call& call, const ExpertReference& reference) {
    const Result slots = output("the slots", reference.fetched(), true);
    const Array own = input(reference.own());
    transfer(runtime::fetch_task(context_, group_.heaps[rank_], balance_,
                                 {call.hidden, Type::kFloat32}, own.data(), slots.array.data()));
    overwrite(own);
    check(call, {slots});
  }

  void return_gradients(const Call& call, const ExpertReference& reference) {
    const Result sums = output("the sums", reference.sums());
    const Array slots = input(reference.slot_gradients(), true);
    const Array own = input(reference.own());
    transfer(runtime::return_task(
        context_, group_.heaps[rank_], balance_, {call.hidden, Type::kFloat32},
        {slots.data(), call.extras ? own.data() : nullptr}, sums.array.data()));
    overwrite(slots);
    overwrite(own);
    check(call, {sums});
  }

  // Low-latency calls.

  void low_latency_dispatch(const Call& call, const Reference& reference) {
    const Batch& batch = scenario_.batches[call.batch];
    Routed& routed = routed_[call.batch];
    LowLatencyHandle& handle = routed.low_latency;
    handle = {nullptr, batch.tokens(rank_), batch.max_tokens, batch.experts, batch.topk};
    const auto shape = runtime::shape_of(scenario_.ranks, handle);
    handle.memory = blank(protocol::low_latency::Routes::at(nullptr, shape).bytes / 4).data();

    const std::size_t local = reference.local_experts().size();
    const std::size_t rows = local * scenario_.ranks * batch.max_tokens;
    const Quantization format = call.quantization;
    const bool quantizes = format != Quantization::kNone;
    const Array x = input(reference.sent_payload());
    const Array x_out =
        blank(rows * (quantizes ? value_bytes(call.hidden, format) / 4 : call.hidden));
    const Array scales = blank(rows * scale_words(call.hidden, format));
    const Array counts = blank(local);
    const Array sources = blank(rows);
    LowLatencyDispatchOutput out{x_out.data(), scales.data(), counts.data(), sources.data()};
    if (quantizes) out.scale_layout = ScaleLayout::kRowMajor;
    const auto args = runtime::low_latency_task(
        context_, handle,
        LowLatencyDispatchInput{x.data(), call.hidden, quantizes ? Type::kBFloat16 : Type::kFloat32,
                                store_ids(batch), format, global_scale(call)},
        out);
    send(call, args, x, [=, this, &routed]() -> Results {
      routed.rows = reference.rows(mask_);
      const Reference::Payload arrives = reference.received_payload(routed.rows, kUnwritten);
      return {{"the counts", counts, reference.counts(mask_), IfFailed::kZeros},
              {"x", x_out, arrives.x, IfFailed::kAnything},
              {"the scales", scales, arrives.scales, IfFailed::kAnything},
              {"the sources", sources, Reference::sources(routed.rows, kUnwritten),
               IfFailed::kAnything}};
    });
  }

  void low_latency_combine(const Call& call, const Reference& reference) {
    const Routed& routed = routed_[call.batch];
    const Array x = input(reference.answers(routed.rows));
    const Array x_out = blank(routed.low_latency.tokens * call.hidden);
    auto* flags = reinterpret_cast<bool*>(blank(routed.low_latency.tokens).data());
    LowLatencyCombineInput in{.x = x.data(),
                              .hidden = call.hidden,
                              .type = Type::kFloat32,
                              .weights = floats(input(reference.token_weights()))};
    if (random_.percent(25)) {  // Ranks need not agree on a gate.
      const Array counters = input(Words(routed.rows.size()));
      const int capacity = scenario_.ranks * routed.low_latency.max_tokens;
      in.gate = producer_.emplace(random_.bits(), x, routed.rows, capacity, counters).gate();
    }
    auto args = runtime::low_latency_task(
        context_, routed.low_latency, in,
        {.x = x_out.data(), .incomplete = scenario_.masks ? flags : nullptr});
    // So few rows would never fill the send buffer.
    if (random_.percent(30))
      args.send_buffer_slots = std::min(args.send_buffer_slots, random_.between(1, 4));
    send(call, args, x, [=, this]() -> Results {
      const Words incomplete = scenario_.masks ? reference.incomplete(mask_) : Words();
      const auto* bytes = reinterpret_cast<const std::uint8_t*>(flags);
      return {
          {"x", x_out, reference.sums(mask_), IfFailed::kPoisonOrExact},
          {"incomplete", input({bytes, bytes + incomplete.size()}), incomplete, IfFailed::kOnes}};
    });
  }

  void launch_beside_producer(const Call& call, const backend::Task& task) {
    run_blocks(2, [&](int stream) {
      if (stream == 1) return producer_->run(scheduler_);
      launch(task);
      if (!producer_->has_raised_all() && context_.host_status->failed.word == 0)
        fail(concat("rank ", rank_, ", ", call.name(), ": it did not await all its counters"));
    });
    producer_.reset();
  }

  template <typename Args>
  void send(const Call& call, Args args, Array x, const std::function<Results()>& results) {
    args.pending_slot = in_flight_.next_pending_slot(false);
    args.send = true;
    args.receive = false;
    if (producer_) {
      launch_beside_producer(call, args);
    } else {
      launch(args);
    }
    overwrite(x);
    std::swap(args.send, args.receive);
    last_ticket_ = in_flight_.add(args);
    sent_.push_back({&call, last_ticket_, results});
  }

  void receive(std::size_t index) {
    const Sent sent = sent_[index];
    sent_.erase(sent_.begin() + index);
    launch(in_flight_.take(sent.ticket));
    if (scenario_.masks) launch(protocol::MaskArgs{protocol::MaskArgs::kRead, 0, mask_.data()});
    check(*sent.call, sent.results());
  }

  /// Receives what `next` needs, and perhaps more, in an order of this rank's own.
  void receive_before(const Call& next) {
    const auto needed = [&](const Sent& sent) {
      if (!next.low_latency()) return false;
      return sent.ticket != last_ticket_ ||
             (sent.call->kind == Call::kLowLatencyDispatch && sent.call->batch == next.batch);
    };
    while (std::ranges::any_of(sent_, needed) ||
           (!sent_.empty() && !random_.percent(hook_percent_))) {
      receive(random_.percent(75) ? 0 : sent_.size() - 1);
    }
  }

  void receive_all() {
    while (!sent_.empty()) receive(random_.bits() % sent_.size());
  }

  /// A rejoin with no barrier must not pair different calls either, however far apart the ranks
  /// are.
  void unmask() {
    using protocol::MaskArgs;
    launch(MaskArgs{scenario_.seed % 2 == 0 ? MaskArgs::kClear : MaskArgs::kRejoin});
  }

  void barrier_and_unmask() {
    receive_all();
    barrier();
    passed_barrier_ = true;
    restored_ = scheduler_.has_woken_a_rank();
    if (scenario_.quitter < 0) return unmask();
    launch(protocol::MaskArgs{protocol::MaskArgs::kRejoin});
    barrier();  // The quitter must hear how far the others have come.
  }

  const Scenario& scenario_;
  Scheduler& scheduler_;
  Group& group_;
  const protocol::GroupContext& context_;
  int rank_;
  Random random_;
  Arena heap_;
  int hook_percent_;  // How often a receive is put off.
  Mask mask_;         // As it was after the last receive.
  bool passed_barrier_ = false;
  bool restored_ = false;             // The stopped rank is back, so nobody may be masked again.
  std::map<int, Routed> routed_;      // By batch.
  std::optional<Producer> producer_;  // Of the combine that is about to be sent.
  Balance balance_;
  runtime::InFlight in_flight_;
  std::vector<Sent> sent_;
  Ticket last_ticket_ = Ticket::kNone;
};

}  // namespace shuttle::test::schedule
