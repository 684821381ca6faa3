// Makes a scenario's calls on every rank, and damages the messages while their reader runs.
#include "fuzz/scenario.hpp"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "fuzz/addresses.hpp"
#include "fuzz/clock.hpp"
#include "fuzz/group.hpp"
#include "fuzz/turns.hpp"
#include "runtime/calls/balance_args.hpp"
#include "runtime/calls/throughput_args.hpp"
#include "runtime/health/messages.hpp"

namespace shuttle::test::fuzz {
namespace {

using protocol::Operation;

/// One rank's caller. Like a GPU's host, it goes on after a fault.
class Caller {
 public:
  Caller(const Scenario& scenario, Group& group, Turns& turns, int rank)
      : scenario_(scenario), group_(group), turns_(turns), context_(group.contexts[rank]) {
    auto* ids = array<std::int32_t>(tokens_ * topk_);
    for (int i = 0; i < tokens_ * topk_; ++i) {
      ids[i] = (rank + i / topk_ + i % topk_ * scenario.stride) % scenario.experts();
    }
    ids_ = {ids, Type::kInt32, topk_};
  }

  void run() {
    on_back_off([this] {
      repair();
      turns_.pass();
      damage();
    });
    const Handle handle = plan();
    dispatch(handle);
    combine(handle);
    low_latency_round();
    plan_balance();
    on_back_off({});
  }

 private:
  static constexpr int kHidden = Scenario::kHidden;
  static constexpr int kLocal = Scenario::kLocalExperts;
  using Element = std::uint16_t;

  struct DamagedWord {
    const Damage* damage;
    std::int32_t* word;
    std::int32_t before = 0;
    std::int32_t after = 0;
  };

  /// Zeros, and exactly so many, for the sanitizer's sake.
  template <typename T>
  T* array(std::int64_t count, bool may_share = false) {
    const std::size_t bytes = count * sizeof(T);
    if (may_share && (scenario_.in_heap >> context_.rank & 1U) != 0) {
      heap_left_ -= protocol::round_up<std::size_t>(bytes, kRowAlignment);
      return reinterpret_cast<T*>(context_.heaps[context_.local_rank()] + heap_left_);
    }
    memory_.push_back(group_.executors[context_.rank]->allocate(bytes));
    return static_cast<T*>(std::memset(memory_.back().get(), 0, bytes));
  }

  void damage() {
    for (DamagedWord& damaged : damaged_words_) {
      damaged.before = *damaged.word;
      const std::uint32_t base = damaged.damage->adds ? damaged.before : 0;
      *damaged.word = damaged.after = static_cast<std::int32_t>(base + damaged.damage->value);
    }
  }

  /// Others may read the same word, and its writer may take it for its own.
  void repair() {
    for (const DamagedWord& damaged : std::views::reverse(damaged_words_)) {
      if (*damaged.word == damaged.after) *damaged.word = damaged.before;
    }
  }

  template <typename Args>
  void launch(Stage stage, Operation operation, const Args& args) {
    const protocol::Call call(context_, operation);
    for (const Damage& one : scenario_.damages) {
      if (one.stage != stage || one.reader != context_.rank || failed()) continue;
      const Words words = find_message(call, args, one);
      if (!words.empty()) damaged_words_.push_back({&one, &words[one.word % words.size()]});
    }
    damage();
    group_.executors[context_.rank]->run(context_, args, {}, 1);
    repair();
    damaged_words_.clear();
  }

  [[nodiscard]] bool failed() const { return context_.host_status->failed.reached(1); }

  Handle plan() {
    const Routing routing{.tokens = tokens_,
                          .experts = scenario_.experts(),
                          .ids = ids_,
                          .order = scenario_.expert_major ? Order::kExpertMajor : Order::kRankMajor,
                          .alignment = scenario_.expert_major && scenario_.extras ? 4 : 1,
                          .max_rows = scenario_.max_rows,
                          .overflow = scenario_.max_rows ? Overflow::kDrop : Overflow::kError};
    auto* memory = array<std::byte>(
        protocol::throughput::Routes::at(nullptr, runtime::route_shape(context_, routing)).bytes);
    const protocol::throughput::PlanArgs args = runtime::plan_task(context_, routing, memory);
    launch(Stage::kPlan, Operation::kPlan, args);
    constexpr int kMaxRows = 256;  // As `max_rows` would be.
    const int rows = std::min(args.routes.summary->rows_in, scenario_.max_rows.value_or(kMaxRows));
    require(rows >= 0, "a plan gave fewer rows than none");
    return {.memory = memory,
            .tokens = tokens_,
            .experts = routing.experts,
            .topk = topk_,
            .order = routing.order,
            .alignment = routing.alignment,
            .rows = rows,
            .token_rows = array<std::int32_t>(rows * topk_)};
  }

  [[nodiscard]] float* weights_for(const Handle& handle) {
    return array<float>(handle.rows * (scenario_.expert_major ? 1 : topk_));
  }

  void dispatch(const Handle& handle) {
    DispatchInput input{.x = array<Element>(tokens_ * kHidden),
                        .hidden = kHidden,
                        .weights = array<float>(tokens_ * topk_)};
    if (!scenario_.expert_major) input.ids = ids_;
    if (scenario_.quantizes) {
      input.quantization = Quantization::kPlain;
    } else if (scenario_.extras) {
      input.scales = Scales{array<float>(tokens_), Type::kFloat32, 1, 1};
    }
    const bool has_scales = scenario_.quantizes || scenario_.extras;
    const Words ids(array<std::int32_t>(handle.rows * topk_), handle.rows * topk_);
    DispatchOutput output{
        array<std::byte>(handle.rows * kHidden * (scenario_.quantizes ? 1 : 2), true),
        has_scales ? array<float>(handle.rows, tokens_ % 2 == 0) : nullptr, ids.data(),
        weights_for(handle), array<std::int32_t>(handle.rows)};
    if (has_scales && scenario_.column_major) output.scale_column_stride = handle.rows;
    launch(Stage::kDispatch, Operation::kDispatch,
           runtime::dispatch_task(context_, group_.heaps[context_.rank], handle, input, output));
    for (const int id : ids) require(id >= -1 && id < kLocal, "an id is no local expert");
  }

  void combine(const Handle& handle) {
    CombineInput input{
        .x = array<Element>(handle.rows * kHidden, true), .hidden = kHidden, .topk = topk_};
    if (scenario_.extras) input.weights = weights_for(handle);
    input.partial_sums = scenario_.partial_sums;
    launch(
        Stage::kCombine, Operation::kCombine,
        runtime::combine_task(context_, group_.heaps[context_.rank], handle, input,
                              {array<Element>(tokens_ * kHidden), array<float>(tokens_ * topk_)}));
  }

  template <typename In, typename Out>
  void exchange(Stage stage, Operation operation, const LowLatencyHandle& handle, const In& input,
                const Out& output) {
    auto args = runtime::low_latency_task(context_, handle, input, output);
    args.pending_slot = 0;
    args.send = args.receive = true;
    launch(stage, operation, args);
  }

  void low_latency_round() {
    LowLatencyHandle handle{nullptr, tokens_, tokens_, scenario_.experts(), topk_};
    handle.memory = array<std::byte>(
        protocol::low_latency::Routes::at(nullptr, runtime::shape_of(scenario_.ranks, handle))
            .bytes);
    const int capacity = scenario_.ranks * tokens_;
    const int rows = kLocal * capacity;
    const bool fp8 = scenario_.extras;
    const Words counts(array<std::int32_t>(kLocal), kLocal);
    exchange(Stage::kLowLatencyDispatch, Operation::kLowLatencyDispatch, handle,
             LowLatencyDispatchInput{array<Element>(tokens_ * kHidden), kHidden, Type::kBFloat16,
                                     ids_, fp8 ? Quantization::kPlain : Quantization::kNone},
             LowLatencyDispatchOutput{array<std::byte>(rows * kHidden * (fp8 ? 1 : 2)),
                                      fp8 ? array<float>(rows) : nullptr, counts.data(),
                                      array<std::int32_t>(rows),
                                      array<std::int64_t>(kLocal * scenario_.ranks)});
    for (const int count : counts) require(count >= 0 && count <= capacity, "an impossible count");
    exchange(Stage::kLowLatencyCombine, Operation::kLowLatencyCombine, handle,
             LowLatencyCombineInput{.x = array<Element>(rows * kHidden),
                                    .hidden = kHidden,
                                    .weights = array<float>(tokens_ * topk_),
                                    .logfmt = scenario_.extras},
             LowLatencyCombineOutput{array<Element>(tokens_ * kHidden)});
  }

  void plan_balance() {
    constexpr int kReplicas = 2;
    const int experts = scenario_.experts();
    const Words ids(array<std::int32_t>(tokens_ * topk_), tokens_ * topk_);
    launch(
        Stage::kBalance, Operation::kBalance,
        runtime::balance_task(
            context_, {ids_, tokens_, experts, kReplicas, scenario_.extras ? 4 : 1, /*min_rows=*/0},
            array<std::byte>(runtime::balance_bytes(context_, experts, kReplicas)),
            {ids.data(), array<std::int32_t>(scenario_.ranks * kReplicas)}));
    for (const int id : ids)
      require(id >= -1 && id < scenario_.ranks * (kLocal + kReplicas),
              "an id is no physical expert");
  }

  const Scenario& scenario_;
  Group& group_;
  Turns& turns_;
  const protocol::GroupContext& context_;
  int tokens_ = scenario_.tokens;
  int topk_ = scenario_.topk;
  ExpertIds ids_;
  std::size_t heap_left_ = Group::kHeapBytes;  // From the top, where the gap begins.
  std::vector<std::shared_ptr<void>> memory_;
  std::vector<DamagedWord> damaged_words_;
};

}  // namespace

std::vector<std::optional<Error>> play(const Scenario& scenario) {
  set_pace(Pace::kStill);
  Group group(scenario);
  int rounds = 0;
  Turns turns(scenario.ranks, [&] {
    group.deliver();
    skip_time(std::chrono::milliseconds(20));
    require(++rounds < 1000, "a wait has outlasted its deadline many times over");
  });
  turns.run([&](int rank) { Caller(scenario, group, turns, rank).run(); });

  std::vector<std::optional<Error>> errors(scenario.ranks);
  for (const protocol::GroupContext& context : group.contexts) {
    protocol::HostStatus& host_status = *context.host_status;
    if (!host_status.failed.reached(1)) continue;
    errors[context.rank] = runtime::describe(context.rank, host_status.fault, host_status.reason);
  }
  return errors;
}

}  // namespace shuttle::test::fuzz
