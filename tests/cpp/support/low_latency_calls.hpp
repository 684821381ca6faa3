// One rank's part in the low-latency calls of a reference case, in the manner of calls.hpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "support/calls.hpp"
#include "support/low_latency_reference.hpp"

namespace shuttle::test {

class LowLatencyDispatchCall {
 public:
  LowLatencyDispatchCall(Rank& rank, const LowLatencyRouting& routing,
                         const LowLatencyDispatchCase& reference, Place place = Place::kOrdinary);

  void run() const;
  [[nodiscard]] Ticket send() const;
  /// As a caller may once the send has ended.
  void overwrite_input() const;
  /// `runs` is how often the call was made, which its statistics show.
  void verify(int runs = 1) const;
  void expect_zero_counts() const;
  [[nodiscard]] std::vector<std::int64_t> waits() const;

  LowLatencyHandle handle;
  LowLatencyDispatchInput input;
  LowLatencyDispatchOutput output;

 private:
  Rank* rank_;
  const RankLowLatencyDispatch* expected_;
  const std::vector<std::int32_t>* expected_counts_;
  std::byte* rows_;
  Output memory_;
  Output x_;
  Output scales_;
  Output token_scales_;
  Output counts_;
  Output sources_;
  Output runs_;
  Output total_counts_;
  Output waits_;
};

class LowLatencyCombineCall {
 public:
  static constexpr std::uint32_t kGateTarget = 0x8000'0002;

  LowLatencyCombineCall(Rank& rank, const LowLatencyRouting& routing,
                        const LowLatencyCombineCase& reference, Place place = Place::kOrdinary);

  void run(const LowLatencyHandle& handle) const;
  [[nodiscard]] Ticket send(const LowLatencyHandle& handle) const;
  void overwrite_input() const;
  void verify() const;
  void expect_poisoned() const { x_.expect_poisoned(); }
  [[nodiscard]] Bytes result() const { return x_.read(); }
  [[nodiscard]] std::vector<std::int64_t> waits() const;

  LowLatencyCombineInput input;
  LowLatencyCombineOutput output;
  // What `input` points to, for a test that writes it.
  std::byte* rows;
  std::uint32_t* counters = nullptr;

 private:
  Rank* rank_;
  const RankLowLatencyCombine* expected_;
  Output x_;
  Output waits_;
};

void receive(Rank& rank, Ticket ticket);

/// A dispatch and a combine.
struct LowLatencyCase {
  explicit LowLatencyCase(const RoutingSpec& routing_spec,
                          const LowLatencyDispatchSpec& dispatch_spec = {},
                          const LowLatencyCombineSpec& combine_spec = {}, int spare_tokens = 0)
      : routing(routing_spec, spare_tokens),
        dispatch(routing, dispatch_spec),
        combine(routing, combine_spec) {}

  LowLatencyRouting routing;
  LowLatencyDispatchCase dispatch;
  LowLatencyCombineCase combine;
};

/// `test_options`, with no more staging than the library says that these need.
Options options_for(std::span<const LowLatencyCase> cases);
inline Options options_for(const LowLatencyCase& one) { return options_for(std::span(&one, 1)); }

/// Runs `body` on the ranks of a case, with its options.
void run_ranks(const LowLatencyCase& reference, const Body& body);

struct LowLatencyRound {
  /// Collective, as it allocates between barriers.
  static LowLatencyRound prepare(Rank& rank, const LowLatencyCase& reference,
                                 Place place = Place::kOrdinary);

  void run_and_verify() const;
  void verify() const;

  LowLatencyDispatchCall dispatch;
  LowLatencyCombineCall combine;
};

}  // namespace shuttle::test
