// Stores a low-latency case's arguments, makes its calls and compares their results.
#include "support/low_latency_calls.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "support/values.hpp"

namespace shuttle::test {
namespace {

using std::int32_t;
using std::int64_t;

Launch only_sending(const Rank& rank) {
  Launch launch = rank.launch();
  launch.send_only = true;
  return launch;
}

/// Statistics start from blank memory, so a call that assigned to them would show.
template <typename T>
std::vector<T> added_to(const Output& statistics) {
  const T blank = from_bytes<T>(Bytes(sizeof(T), kBlank)).front();
  std::vector<T> values = from_bytes<T>(statistics.read());
  for (T& value : values) value -= blank;
  return values;
}

void expect_plausible(const std::vector<int64_t>& waits) {
  constexpr int64_t kMinutes = 1'000'000'000'000;  // In cycles or in nanoseconds.
  for (const int64_t wait : waits)
    EXPECT_TRUE(wait >= 0 && wait < kMinutes) << "a wait of " << wait;
}

/// Only those that are awaited have come, and the array ends with the last of them.
std::vector<std::uint32_t> open_counters(const LowLatencyRouting& routing, int rank,
                                         int block_rows) {
  std::vector<std::uint32_t> counters(1);
  for (const GatedRows& awaited : gated_rows(routing, rank, block_rows)) {
    counters.resize(awaited.counter + 1);
    counters.back() = LowLatencyCombineCall::kGateTarget;
  }
  return counters;
}

}  // namespace

LowLatencyDispatchCall::LowLatencyDispatchCall(Rank& rank, const LowLatencyRouting& routing,
                                               const LowLatencyDispatchCase& reference, Place place)
    : handle{.tokens = routing.spec.tokens[rank.index()],
             .max_tokens = routing.max_tokens,
             .experts = routing.spec.experts,
             .topk = routing.spec.topk},
      rank_(&rank),
      expected_(&reference.ranks[rank.index()]),
      expected_counts_(&routing.ranks[rank.index()].counts),
      rows_(rank.store(expected_->x)),
      memory_(rank, "the handle", rank.communicator().low_latency_handle_bytes(handle), place),
      x_(rank, "dispatched x", expected_->x_out.size(), place),
      scales_(rank, "dispatched scales", expected_->scales_out.size(), place),
      token_scales_(rank, "dispatched token scales", expected_->token_scales_out.size(), place),
      counts_(rank, "counts", expected_counts_->size() * sizeof(int32_t), place),
      sources_(rank, "source tokens", expected_->sources_out.size(), place),
      runs_(rank, "runs", expected_->runs_out.size() * sizeof(int64_t), place),
      total_counts_(rank, "total counts", expected_counts_->size() * sizeof(int32_t), place),
      waits_(rank, "dispatch's waits", routing.spec.ranks() * sizeof(int64_t), place) {
  const LowLatencyDispatchSpec& spec = reference.spec;
  const Type id_type = routing.spec.id_type;
  handle.memory = memory_.data();
  input = {
      .x = rows_,
      .hidden = spec.hidden,
      .type = spec.type,
      .ids = {rank.store(pack_ids(routing.ranks[rank.index()].ids, id_type)), id_type, handle.topk},
      .quantization = spec.quantization};
  output = {.x = x_.data(),
            .scales = scales_.data(),
            .counts = counts_.data<int32_t>(),
            .scale_layout = spec.scale_layout};
  if (const auto& scale = expected_->global_scale) input.global_scale = rank.store_floats({*scale});
  if (const auto& scales = expected_->scales) input.scales = rank.store(*scales);
  if (spec.token_scales) {
    input.token_scales = reinterpret_cast<const float*>(rank.store(expected_->token_scales));
    output.token_scales = token_scales_.data<float>();
  }
  if (!spec.optional_outputs) return;
  output.source_tokens = sources_.data<int32_t>();
  output.runs = runs_.data<int64_t>();
  output.total_counts = total_counts_.data<int32_t>();
  output.waits = waits_.data<int64_t>();
}

void LowLatencyDispatchCall::run() const {
  EXPECT_EQ(rank_->communicator().low_latency_dispatch(handle, input, output, rank_->launch()),
            Ticket::kNone);
}

Ticket LowLatencyDispatchCall::send() const {
  return rank_->communicator().low_latency_dispatch(handle, input, output, only_sending(*rank_));
}

void LowLatencyDispatchCall::overwrite_input() const {
  rank_->device().upload(rows_, Bytes(expected_->x.size()));
}

void LowLatencyDispatchCall::verify(int runs) const {
  counts_.expect_starts_with(to_bytes(*expected_counts_));
  x_.expect_starts_with(expected_->x_out);
  scales_.expect_starts_with(expected_->scales_out);
  token_scales_.expect_starts_with(expected_->token_scales_out);
  memory_.expect_starts_with({});  // Its contents are the library's own affair, but not its bounds.
  if (output.waits == nullptr) return;
  sources_.expect_starts_with(expected_->sources_out);
  runs_.expect_starts_with(to_bytes(expected_->runs_out));
  std::vector<int32_t> totals = *expected_counts_;
  for (int32_t& total : totals) total *= runs;
  EXPECT_EQ(added_to<int32_t>(total_counts_), totals);
  expect_plausible(waits());
}

void LowLatencyDispatchCall::expect_zero_counts() const {
  const std::vector<int32_t> zeros(expected_counts_->size());
  counts_.expect_starts_with(to_bytes(zeros));
  EXPECT_EQ(added_to<int32_t>(total_counts_), zeros);
  for (const Output* bounded : {&memory_, &x_, &scales_, &token_scales_, &sources_, &runs_}) {
    bounded->expect_starts_with({});
  }
}

std::vector<int64_t> LowLatencyDispatchCall::waits() const { return added_to<int64_t>(waits_); }

LowLatencyCombineCall::LowLatencyCombineCall(Rank& rank, const LowLatencyRouting& routing,
                                             const LowLatencyCombineCase& reference, Place place)
    : rows(rank.store(reference.ranks[rank.index()].x, place)),
      rank_(&rank),
      expected_(&reference.ranks[rank.index()]),
      x_(rank, "combined x", expected_->x_out.size(), place),
      waits_(rank, "combine's waits", routing.spec.ranks() * sizeof(int64_t), place) {
  const LowLatencyCombineSpec& spec = reference.spec;
  input = {.x = rows,
           .hidden = spec.hidden,
           .type = spec.type,
           .row_stride = spec.padding == 0 ? 0 : spec.hidden + spec.padding,
           .weights = rank.store_floats(expected_->weights),
           .logfmt = spec.logfmt,
           .quantization = spec.fp8 ? Quantization::kPlain : Quantization::kNone};
  if (spec.gate_block_rows) {
    const auto values = open_counters(routing, rank.index(), *spec.gate_block_rows);
    counters = reinterpret_cast<std::uint32_t*>(rank.store(to_bytes(values)));
    input.gate = Gate{counters, kGateTarget, *spec.gate_block_rows, /*sms=*/1 + rank.index() % 2};
  }
  if (spec.id_type) {
    input.ids = {rank.store(pack_ids(expected_->ids, *spec.id_type)), *spec.id_type,
                 routing.spec.topk};
  }
  output = {.x = x_.data(), .waits = spec.waits ? waits_.data<int64_t>() : nullptr};
}

void LowLatencyCombineCall::run(const LowLatencyHandle& handle) const {
  EXPECT_EQ(rank_->communicator().low_latency_combine(handle, input, output, rank_->launch()),
            Ticket::kNone);
}

Ticket LowLatencyCombineCall::send(const LowLatencyHandle& handle) const {
  return rank_->communicator().low_latency_combine(handle, input, output, only_sending(*rank_));
}

void LowLatencyCombineCall::overwrite_input() const {
  rank_->device().upload(rows, Bytes(expected_->x.size()));
}

void LowLatencyCombineCall::verify() const {
  expect_plausible(waits());
  if (!input.logfmt) return x_.expect_starts_with(expected_->x_out);
  const std::vector<float> sums = decode_all(FloatFormat::of(input.type), result());
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (std::isnan(sums[i]) && std::isnan(expected_->least[i])) continue;
    ASSERT_TRUE(sums[i] >= expected_->least[i] && sums[i] <= expected_->most[i])
        << "combined x: element " << i << " is " << sums[i] << ", not from " << expected_->least[i]
        << " to " << expected_->most[i];
  }
}

std::vector<int64_t> LowLatencyCombineCall::waits() const { return added_to<int64_t>(waits_); }

void receive(Rank& rank, Ticket ticket) { rank.communicator().receive(ticket, rank.launch()); }

Options options_for(std::span<const LowLatencyCase> cases) {
  Options options = test_options();
  for (const auto& [routing, dispatch, combine] : cases) {
    for (const auto& [hidden, type] : {std::pair{dispatch.spec.hidden, dispatch.spec.type},
                                       {combine.spec.hidden, combine.spec.type}}) {
      const StagingShape shape{routing.spec.ranks(), routing.max_tokens, hidden, routing.spec.topk,
                               type};
      options.staging_bytes = std::max(options.staging_bytes, staging_bytes(shape));
    }
  }
  return options;
}

void run_ranks(const LowLatencyCase& reference, const Body& body) {
  run_ranks(reference.routing.spec.ranks(), body, options_for(reference));
}

LowLatencyRound LowLatencyRound::prepare(Rank& rank, const LowLatencyCase& reference, Place place) {
  rank.communicator().synchronize();
  rank.barrier();
  LowLatencyRound round{{rank, reference.routing, reference.dispatch, place},
                        {rank, reference.routing, reference.combine, place}};
  rank.barrier();
  return round;
}

void LowLatencyRound::run_and_verify() const {
  dispatch.run();
  combine.run(dispatch.handle);
  verify();
}

void LowLatencyRound::verify() const {
  combine.verify();
  dispatch.verify();
}

}  // namespace shuttle::test
