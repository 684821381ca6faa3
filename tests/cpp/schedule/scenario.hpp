// What a seed asks of a group: its shape and its calls. All is tiny, so that every ring wraps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/failure.hpp"
#include "protocol/base/limits.hpp"
#include "protocol/state/net_command.hpp"
#include "shuttle/communicator.hpp"
#include "support/balance_reference.hpp"
#include "support/random.hpp"
#include "support/wire_formats.hpp"

namespace shuttle::test::schedule {

inline constexpr std::uint64_t kTimeoutNanos = 1'000'000'000;
inline constexpr int kWidestRow = 100;  // Of FP32 values. That is two pieces here.
inline constexpr int kMaxCallTopK = 3;  // Of a token.

struct Batch {
  int experts;
  int topk;
  int max_tokens;
  bool expert_major;
  int alignment;
  std::vector<std::vector<std::int32_t>> ids;         // By rank, [tokens, topk].
  std::vector<std::vector<std::int32_t>> kept_ids{};  // The same, with -1 for what is dropped.
  std::map<int, int> max_rows{};                      // Of the ranks that drop rows.

  [[nodiscard]] int ranks() const { return static_cast<int>(ids.size()); }
  [[nodiscard]] int tokens(int rank) const { return static_cast<int>(ids[rank].size()) / topk; }
  [[nodiscard]] int id(int rank, int token, int k) const {
    return kept_ids[rank][token * topk + k];
  }
  [[nodiscard]] int owner(int expert) const { return expert < 0 ? -1 : expert * ranks() / experts; }

  /// Gives `rank` room for so many rows, and drops the others.
  void limit(int rank, int room) {
    max_rows[rank] = room;
    int row = 0;
    // Adds a row for each token with an id that is `chosen`.
    const auto lay_out = [&](auto chosen) {
      for (std::vector<std::int32_t>& source : kept_ids) {
        for (auto token = source.begin(); token != source.end(); token += topk) {
          if (std::none_of(token, token + topk, chosen)) continue;
          if (row++ >= room - room % alignment) std::replace_if(token, token + topk, chosen, -1);
        }
      }
    };
    if (!expert_major) lay_out([&](int id) { return owner(id) == rank; });
    for (int expert = 0; expert < experts && expert_major; ++expert) {
      if (owner(expert) == rank) lay_out([&](int id) { return id == expert; });
      row = (row + alignment - 1) / alignment * alignment;
    }
  }
};

struct Call {
  enum Kind : std::uint8_t {
    kPlan,
    kDispatch,
    kCombine,
    kLowLatencyDispatch,
    kLowLatencyCombine,
    kPlanBalance,
    kFetchWeights,
    kReturnGradients,
    kUnmask,            // Each rank clears its masks when it gets here, whatever is in flight.
    kBarrierAndUnmask,  // All ranks finish their calls and pass a barrier before they do that.
  };

  Kind kind;
  int batch;
  int hidden;
  bool extras;  // Throughput: scales in a dispatch, weights in a combine, the owners' gradients.
  int number;
  bool factors = false;                             // Of a throughput dispatch or combine.
  PartialSums partial_sums = PartialSums::kAll;     // Of the latter.
  Quantization quantization = Quantization::kNone;  // Of a dispatch in either mode.

  [[nodiscard]] bool low_latency() const {
    return kind == kLowLatencyDispatch || kind == kLowLatencyCombine;
  }
  [[nodiscard]] std::string name() const {
    const std::vector<const char*> kinds{"plan",
                                         "dispatch",
                                         "combine",
                                         "low-latency dispatch",
                                         "low-latency combine",
                                         "balance plan",
                                         "fetch of weights",
                                         "return of gradients"};
    return concat("call ", number, " (", kinds[kind], ")");
  }
};

class Scenario {
 public:
  explicit Scenario(std::uint64_t from_seed) : seed(from_seed), random_(from_seed) {
    const int nodes = random_.pick({1, 1, 1, 2, 2, 2, 3});
    node_size = nodes == 1 ? random_.between(2, 4) : random_.pick({1, 2, nodes == 2 ? 2 : 1});
    ranks = nodes * node_size;
    masks = random_.percent(30);
    rails = nodes > 1 && !masks && random_.percent(50);
    eager = nodes > 1 && !masks && random_.percent(12);
    signal_order = static_cast<protocol::SignalOrder>(seed % 3);
    // The last gives rings whose slots are no multiple of a batch.
    window_bytes = ranks * random_.pick({512, 512, 1024, 2304});
    heap_percent = random_.pick({0, 50, 100});
    low_latency_tokens = random_.between(1, 4);

    if (masks) {
      add_masked_calls();
    } else {
      add_calls();
      if (seed % 5 == 0) add_balance();
    }
  }

  [[nodiscard]] std::string describe() const {
    const char* topology = node_size == ranks ? "" : rails ? ", rails" : ", mesh";
    const std::vector<const char*> orders{"", ", signals ordered by fences", ", signals ordered"};
    return concat(ranks / node_size, " x ", node_size, " ranks", topology, eager ? ", eager" : "",
                  masks ? ", masks" : "",
                  node_size == ranks ? "" : orders[static_cast<int>(signal_order)]);
  }

  [[nodiscard]] bool skips(int rank, const Call& call) const {
    return rank == quitter && call.number >= first_skipped_ && call.number < barrier_call_;
  }

  std::uint64_t seed;
  int ranks;
  int node_size;
  bool rails;
  bool eager;
  bool masks;
  protocol::SignalOrder signal_order;
  int window_bytes;
  int heap_percent;  // Of the tensors that could be in the heap.
  int low_latency_tokens;
  int quitter = -1;  // A rank that leaves out the last calls before the kBarrierAndUnmask.
  std::vector<Batch> batches;
  std::optional<BalanceCase> balance;
  std::vector<Call> calls;

 private:
  int add_batch(int max_tokens, bool expert_major, int alignment) {
    Batch batch{random_.between(ranks - 1, 2 * ranks + 1),
                random_.between(1, kMaxCallTopK),
                max_tokens,
                expert_major,
                alignment,
                {}};
    const int hot = random_.between(0, batch.experts - 1);
    const int hot_percent = random_.pick({0, 0, 70});
    for (int rank = 0; rank < ranks; ++rank) {
      const int tokens = random_.percent(60) ? max_tokens : random_.between(0, max_tokens);
      for (std::int32_t& id : batch.ids.emplace_back(tokens * batch.topk)) {
        id = random_.percent(hot_percent) ? hot : random_.between(-1, batch.experts - 1);
      }
    }
    batch.kept_ids = batch.ids;
    batches.push_back(batch);
    return static_cast<int>(batches.size()) - 1;
  }

  void quantize(Call& call, std::initializer_list<Quantization> formats, int most_channels) {
    call.quantization = random_.pick(formats);
    const int unit = hidden_multiple(call.quantization);
    call.hidden = unit * random_.between(1, most_channels / unit);
    call.extras = false;
  }

  void add_call(Call::Kind kind, int batch) {
    using enum Quantization;
    calls.push_back({kind, batch, random_.pick({4, 16, 48, kWidestRow}), random_.percent(50),
                     static_cast<int>(calls.size())});
    if (kind == Call::kDispatch && random_.percent(20)) {
      quantize(calls.back(), {kPlain, kPowerOfTwo, kMxFp8, kNvFp4}, /*most_channels=*/384);
    } else if (kind == Call::kLowLatencyDispatch && random_.percent(20)) {
      quantize(calls.back(), {kUe8m0, kMxFp8, kNvFp4}, /*most_channels=*/2 * kWidestRow);
    } else if (kind == Call::kDispatch) {
      calls.back().factors = random_.percent(30);
    }
    if (kind != Call::kCombine) return;
    calls.back().factors = random_.percent(40);
    calls.back().partial_sums = pick_partial_sums();
  }

  PartialSums pick_partial_sums() {
    using enum PartialSums;
    return random_.pick({kAll, kAll, kAll, kInRanks, kNone, kNone});
  }

  void add_round() {
    const bool expert_major = random_.percent(50);
    // The most are two tiles, and wrap a ring that is long enough for batches of several rows.
    const int tokens = random_.percent(8) ? 40 : random_.pick({3, 8, 14});
    const int batch = add_batch(tokens, expert_major, expert_major ? random_.between(1, 2) : 1);
    const int dropping_percent = random_.pick({0, 0, 0, 60});
    for (int rank = 0; rank < ranks; ++rank) {
      if (random_.percent(dropping_percent))
        batches[batch].limit(rank, random_.between(0, 2 * batches[batch].max_tokens));
    }
    for (const auto kind : {Call::kPlan, Call::kDispatch, Call::kCombine}) add_call(kind, batch);
    if (random_.percent(25)) add_call(random_.pick({Call::kDispatch, Call::kCombine}), batch);
  }

  /// A combine is of either of the last two dispatches, as with two micro-batches.
  void add_decoding(int count) {
    const int first = static_cast<int>(batches.size());
    for (int i = 0; i < count; ++i) {
      if (i == 0 || random_.percent(45)) {
        add_call(Call::kLowLatencyDispatch, add_batch(low_latency_tokens, true, 1));
      } else {
        const int batch = static_cast<int>(batches.size()) - random_.between(1, 2);
        add_call(Call::kLowLatencyCombine, std::max(batch, first));
      }
    }
  }

  void add_calls() {
    const int mode = random_.between(0, 9);
    if (mode == 0) add_decoding(random_.between(1, 3));
    if (mode < 6) add_round();
    if (mode == 1) add_round();
    if (mode == 0 || mode >= 6) add_decoding(random_.between(5, 8));
  }

  BalanceSpec draw_balance() {
    BalanceSpec spec{.tokens = std::vector<int>(ranks), .ranks_per_node = node_size};
    const int most_tokens = random_.pick({3, 14, 14, 70});  // The last are three runs.
    for (int& tokens : spec.tokens)
      tokens = random_.percent(20) ? 0 : random_.between(1, most_tokens);
    const int most_ids = protocol::kMaxExperts / ranks;  // Of a rank: its experts and its slots.
    spec.experts = random_.between(ranks - 1, std::min(3, most_ids - 1) * ranks);
    spec.topk = random_.between(1, kMaxCallTopK);
    spec.replicas = std::min(random_.between(1, 3), most_ids - spec.first_slot());
    spec.alignment = random_.pick({1, 1, 2, 4});
    spec.min_rows = random_.pick({0, 0, 0, 6});
    if (random_.percent(30)) spec.max_rows = random_.between(0, 2 * most_tokens);
    spec.draw_skew(random_);
    if (most_ids > 4 && random_.percent(40)) {  // Many hot experts, so a borrower needs several.
      spec.replicas = 2;
      spec.experts = (most_ids - spec.replicas) * ranks;
      spec.hot_percent = 100;
      spec.hot_experts = spec.first_slot();
      spec.first_hot = spec.hot_experts * random_.between(0, ranks - 1);
    }
    return spec;
  }

  /// A balance plan and its transfers, anywhere among the other calls.
  void add_balance() {
    balance.emplace(draw_balance());
    int earliest = 0;
    const auto insert = [&](Call::Kind kind) {
      const auto count = static_cast<int>(calls.size());
      const int index = random_.percent(40) ? earliest : random_.between(earliest, count);
      const int elements = random_.pick({4, 48, kWidestRow, 3 * kWidestRow});
      calls.insert(calls.begin() + index, {kind, 0, elements, random_.percent(70), count});
      earliest = index + 1;
    };
    insert(Call::kPlanBalance);
    if (random_.percent(85)) insert(Call::kFetchWeights);
    insert(Call::kReturnGradients);
    if (random_.percent(25)) insert(Call::kFetchWeights);
  }

  void add_masked_calls() {
    add_decoding(random_.between(6, 10));
    if (random_.percent(30)) {
      barrier_call_ = static_cast<int>(calls.size());
      if (random_.percent(50)) quitter = random_.between(0, ranks - 1);
      first_skipped_ = random_.between(0, barrier_call_ - 1);
      add_call(Call::kBarrierAndUnmask, 0);
      add_decoding(random_.between(2, 5));
      return;
    }
    const int percent = random_.pick({0, 25, 70});
    for (auto index = std::ssize(calls) - 1; index >= 2; --index) {
      if (random_.percent(percent))
        calls.insert(calls.begin() + index, {Call::kUnmask, 0, 0, false, -1});
    }
  }

  Random random_;
  int first_skipped_ = 0;
  int barrier_call_ = 0;  // The number of the kBarrierAndUnmask.
};

}  // namespace shuttle::test::schedule
