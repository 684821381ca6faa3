// Low-latency calls that fail between ranks: a dispatch leaves zero counts, and a combine NaN.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "support/cluster.hpp"
#include "support/low_latency_calls.hpp"

namespace shuttle::test {
namespace {

using std::to_string;

/// One thread may fail while others still write results, so failures are tried with several.
constexpr int kSms = 3;

using LowLatencyFailure = ClusterTest;

INSTANTIATE_TEST_SUITE_P(, LowLatencyFailure,
                         testing::Values(Cluster{}, Cluster{2, 2}, Cluster{2, 2, Topology::kRails},
                                         Cluster{2, 2, Topology::kRails, Link::kOrderedWire,
                                                 /*eager=*/true}),
                         testing::PrintToStringParamName());

RoutingSpec four_ranks() { return {.tokens = {6, 9, 7, 5}, .topk = 3}; }

void expect_dispatch_to_fail(Rank& rank, const ExpectedError& error, const LowLatencyRound& round) {
  rank.set_sms(kSms);
  expect_failure(rank, error, [&] { round.dispatch.run(); });
  round.dispatch.expect_zero_counts();
}

void expect_combine_to_fail(Rank& rank, const ExpectedError& error, const LowLatencyRound& round) {
  rank.set_sms(kSms);
  expect_failure(rank, error, [&] { round.combine.run(round.dispatch.handle); });
  round.combine.expect_poisoned();
}

/// The barrier keeps a failure that comes next out of a slower rank's dispatch.
LowLatencyRound dispatched(Rank& rank, const LowLatencyCase& reference) {
  const auto round = LowLatencyRound::prepare(rank, reference);
  round.dispatch.run();
  rank.communicator().synchronize();
  rank.barrier();
  return round;
}

TEST_P(LowLatencyFailure, BadIdNamesItsTokenAndValueOnEveryRank) {
  for (const std::int64_t id : {std::int64_t{8}, std::int64_t{-2}, (std::int64_t{1} << 32) + 1}) {
    LowLatencyCase reference({.tokens = {6, 140, 7, 5}}, {.hidden = 8}, {.hidden = 8});
    reference.routing.ranks[1].ids[2 * 137 + 1] = id;
    const ExpectedError error{
        ErrorCode::kBadExpertId, 1, {"token 137 of rank 1", "id " + to_string(id) + " in slot 1"}};
    run_ranks(reference, [&](Rank& rank) {
      expect_dispatch_to_fail(rank, error, LowLatencyRound::prepare(rank, reference));
    });
  }
}

TEST_P(LowLatencyFailure, BadIdThatWasNotDispatchedFailsItsCombineAndThePeersNextCall) {
  for (const bool exists : {true, false}) {
    LowLatencyCase reference(four_ranks(), {}, {.id_type = Type::kInt64});
    const auto sent = row_of(reference.routing.ranks[1].ids, 4, 3);
    std::int64_t id = exists ? 0 : (std::int64_t{1} << 32) + std::ranges::max(sent);
    while (std::ranges::count(sent, id) > 0) ++id;
    reference.combine.ranks[1].ids[4 * 3 + 2] = id;
    const ExpectedError error{
        ErrorCode::kBadExpertId, 1, {"token 4 of rank 1", "id " + to_string(id) + " in slot 2"}};
    run_ranks(reference, [&](Rank& rank) {
      const LowLatencyRound round = dispatched(rank, reference);
      if (rank.index() == 1) return expect_combine_to_fail(rank, error, round);
      expect_failure(rank, error, [&] {
        round.combine.run(round.dispatch.handle);
        round.dispatch.run();
      });
    });
  }
}

/// Rank 1 alone takes its arguments from `odd`.
void check_mismatch(const std::string& phrase, const LowLatencyCase& odd, bool in_combine) {
  SCOPED_TRACE(phrase);
  const std::vector cases{LowLatencyCase(four_ranks()), odd};
  const ExpectedError error{ErrorCode::kMismatch, 1, {phrase}};
  const auto body = [&](Rank& rank) {
    const LowLatencyCase& mine = cases[rank.index() == 1 ? 1 : 0];
    if (in_combine) return expect_combine_to_fail(rank, error, dispatched(rank, mine));
    expect_dispatch_to_fail(rank, error, LowLatencyRound::prepare(rank, mine));
  };
  run_ranks(4, body, options_for(cases));
}

constexpr const char* kSlotsOverlap =
    "ranks that differ in shape race for staging bytes, which the failed call then discards";

TEST_P(LowLatencyFailure, MismatchOfADispatchNamesTheField) {
  if (kThreadSanitizer) GTEST_SKIP() << kSlotsOverlap;
  const auto check = [](const std::string& phrase, const LowLatencyCase& odd) {
    check_mismatch(phrase, odd, /*in_combine=*/false);
  };
  const RoutingSpec usual = four_ranks();
  check("hidden size is 256 on rank 1 but 128", LowLatencyCase(usual, {.hidden = 256}));
  check("dtype is float16 on rank 1 but bfloat16", LowLatencyCase(usual, {.type = Type::kFloat16}));
  check("wire format is FP8 on rank 1",
        LowLatencyCase(usual, {.quantization = Quantization::kPlain}));
  check("wire format is NVFP4 on rank 1",
        LowLatencyCase(usual, {.quantization = Quantization::kNvFp4}));
  check("token capacity is 50 on rank 1 but 9", LowLatencyCase(usual, {}, {}, /*spare_tokens=*/41));
  check("top-k is 32 on rank 1 but 3", LowLatencyCase({.tokens = usual.tokens, .topk = 32}));
  check("number of experts is 90 on rank 1 but 8",
        LowLatencyCase({.tokens = usual.tokens, .experts = 90, .topk = usual.topk}));
}

TEST_P(LowLatencyFailure, MismatchOfACombineNamesTheField) {
  if (kThreadSanitizer) GTEST_SKIP() << kSlotsOverlap;
  const auto check = [](const std::string& phrase, const LowLatencyCombineSpec& odd) {
    check_mismatch(phrase, LowLatencyCase(four_ranks(), {}, odd), /*in_combine=*/true);
  };
  check("hidden size is 64 on rank 1 but 128", {.hidden = 64});
  check("dtype is float32 on rank 1 but bfloat16", {.type = Type::kFloat32});
  check("wire format is LogFMT on rank 1", {.logfmt = true});
  check("wire format is FP8 on rank 1", {.fp8 = true});
}

TEST_P(LowLatencyFailure, MismatchOfTheKindOfCall) {
  if (kThreadSanitizer) GTEST_SKIP() << kSlotsOverlap;
  const LowLatencyCase reference(four_ranks());
  const ExpectedError error{ErrorCode::kMismatch, 1, {"combine on rank 1"}};
  run_ranks(reference, [&](Rank& rank) {
    const auto unused = LowLatencyRound::prepare(rank, reference);
    const LowLatencyRound round = dispatched(rank, reference);
    if (rank.index() == 1) return expect_combine_to_fail(rank, error, round);
    expect_dispatch_to_fail(rank, error, unused);
  });
}

TEST_P(LowLatencyFailure, MismatchOfTheMode) {
  const LowLatencyCase reference(four_ranks());
  const RoundCase throughput(four_ranks());
  const ExpectedError error{
      ErrorCode::kMismatch, 1, {"low-latency dispatch on", "a new dispatch on", "on rank 1"}};
  for (const bool odd_one_plans : {true, false}) {
    run_ranks(reference, [&](Rank& rank) {
      Round other = Round::prepare(rank, throughput);
      const auto round = LowLatencyRound::prepare(rank, reference);
      if (odd_one_plans != (rank.index() == 1)) return expect_dispatch_to_fail(rank, error, round);
      expect_failure(rank, error, [&] { other.plan.run(); });
    });
  }
}

TEST_P(LowLatencyFailure, MismatchOfHandlesThatHaveTheSameShape) {
  const LowLatencyCase reference(four_ranks());
  const ExpectedError error{ErrorCode::kMismatch, 1, {"handle of rank 1 is from another dispatch"}};
  run_ranks(reference, [&](Rank& rank) {
    const LowLatencyRound first = dispatched(rank, reference);
    const LowLatencyRound second = dispatched(rank, reference);
    expect_combine_to_fail(rank, error, rank.index() == 1 ? second : first);
  });
}

ExpectedError stale_handle(int culprit) {
  return {ErrorCode::kInvalidArgument, culprit, {"not from a dispatch that it completed"}};
}

/// The last rank's handle holds `byte` throughout.
void check_garbage_handle(const std::vector<int>& tokens, std::byte byte) {
  const LowLatencyCase reference({.tokens = tokens, .topk = 3});
  const int last = reference.routing.spec.ranks() - 1;
  run_ranks(reference, [&](Rank& rank) {
    const LowLatencyRound round = dispatched(rank, reference);
    const LowLatencyHandle& handle = round.dispatch.handle;
    if (rank.index() == last) {
      rank.device().upload(handle.memory,
                           Bytes(rank.communicator().low_latency_handle_bytes(handle), byte));
    }
    expect_combine_to_fail(rank, stale_handle(last), round);
  });
}

TEST_P(LowLatencyFailure, HandlesOfGarbageFailEveryRank) {
  for (const int byte : {0x00, 0x7f, 0xff}) check_garbage_handle({6, 9, 7, 5}, std::byte(byte));
}

TEST(Memcheck, LowLatencyHandleOfGarbage) { check_garbage_handle({9}, std::byte{0x7f}); }

TEST_P(LowLatencyFailure, HandlesOfADispatchNotYetReceivedFailEveryRank) {
  const LowLatencyCase reference(four_ranks());
  run_ranks(reference, [&](Rank& rank) {
    // The handle starts out sound, so it is the send that must void it.
    const LowLatencyRound round = dispatched(rank, reference);
    const Ticket ticket = round.dispatch.send();
    if (rank.index() != 1) receive(rank, ticket);
    rank.communicator().synchronize();
    rank.barrier();
    expect_combine_to_fail(rank, stale_handle(1), round);
  });
}

TEST(LowLatencyHandles, DispatchedIntoAgainFailACombineInFlight) {
  const LowLatencyCase reference({.tokens = {9}, .topk = 3});
  run_ranks(reference, [&](Rank& rank) {
    const LowLatencyRound round = dispatched(rank, reference);
    const Ticket ticket = round.combine.send(round.dispatch.handle);
    round.dispatch.run();
    expect_failure(rank, stale_handle(0), [&] { receive(rank, ticket); });
    round.combine.expect_poisoned();
  });
}

TEST_P(LowLatencyFailure, HandlesThatMisstateTheirDispatchFailEveryRank) {
  const LowLatencyCase reference(four_ranks());
  run_ranks(reference, [&](Rank& rank) {
    LowLatencyRound round = dispatched(rank, reference);
    if (rank.index() == 1) --round.dispatch.handle.tokens;
    expect_failure(rank, stale_handle(1), [&] { round.combine.run(round.dispatch.handle); });
  });
}

TEST_P(LowLatencyFailure, TimeoutNamesTheLateRankWhichThenFailsToo) {
  const LowLatencyCase reference(four_ranks());
  Options impatient = options_for(reference);
  impatient.timeout_seconds = 0.3;
  const ExpectedError error{ErrorCode::kTimeout, 1, {"0.3 s for rank 1"}};
  for (const auto expect_call_to_fail : {expect_dispatch_to_fail, expect_combine_to_fail}) {
    run_ranks(reference, [&](Rank& rank) {
      // The handle comes from a communicator with a long timeout, so that a busy machine cannot
      // fail its call.
      const LowLatencyRound earlier = dispatched(rank, reference);
      rank.connect(impatient);
      auto round = LowLatencyRound::prepare(rank, reference);
      round.dispatch.handle = earlier.dispatch.handle;
      for (const bool late : {false, true}) {
        if (late == (rank.index() == 1)) expect_call_to_fail(rank, error, round);
        rank.barrier();
      }
    });
  }
}

TEST_P(LowLatencyFailure, TimeoutComesFromTheReceiveAndIsFinal) {
  const LowLatencyCase reference(four_ranks());
  Options impatient = options_for(reference);
  impatient.timeout_seconds = 0.1;
  const ExpectedError error{ErrorCode::kTimeout, 0, {"0.1 s for rank 0", "cannot be used again"}};
  const auto body = [&](Rank& rank) {
    const auto first = LowLatencyRound::prepare(rank, reference);
    const auto second = LowLatencyRound::prepare(rank, reference);
    if (rank.index() == 0) return;
    const std::array tickets{first.dispatch.send(), second.dispatch.send()};
    rank.communicator().synchronize();
    rank.barrier();
    expect_failure(rank, error, [&] { receive(rank, tickets[0]); });
    first.dispatch.expect_zero_counts();
    expect_failure(rank, error, [&] { receive(rank, tickets[1]); });
    second.dispatch.expect_zero_counts();
    expect_error(error, [&] { first.dispatch.run(); });
  };
  run_ranks(4, body, impatient);
}

TEST_P(LowLatencyFailure, RefusalOfABadArgumentReachesThePeers) {
  const LowLatencyCase reference(four_ranks());
  const ExpectedError error{ErrorCode::kInvalidArgument, 1, {"hidden size is 7"}};
  for (const auto expect_call_to_fail : {expect_dispatch_to_fail, expect_combine_to_fail}) {
    run_ranks(reference, [&](Rank& rank) {
      auto round = LowLatencyRound::prepare(rank, reference);
      round.dispatch.handle = dispatched(rank, reference).dispatch.handle;
      if (rank.index() != 1) return expect_call_to_fail(rank, error, round);
      round.dispatch.input.hidden = 7;
      expect_failure(rank, error, [&] { round.dispatch.run(); });
    });
  }
}

TEST_P(LowLatencyFailure, RefusalIsNotHiddenByTheRefusersNextCall) {
  const LowLatencyCase reference(four_ranks());
  run_ranks(reference, [&](Rank& rank) {
    const auto round = LowLatencyRound::prepare(rank, reference);
    if (rank.index() == 0) rank.communicator().refuse("skipping a batch", rank.launch());
    expect_dispatch_to_fail(rank, {ErrorCode::kInvalidArgument, 0, {"skipping a batch"}}, round);
  });
}

TEST_P(LowLatencyFailure, RefusalDoesNotFailAnEarlierCallThatIsReceivedLater) {
  const LowLatencyCase reference(four_ranks());
  run_ranks(reference, [&](Rank& rank) {
    const auto round = LowLatencyRound::prepare(rank, reference);
    const Ticket ticket = round.dispatch.send();
    // Any number of refusals, since they take no staging buffer.
    for (int i = 0; i < 5; ++i) rank.communicator().refuse("nothing to do", rank.launch());
    rank.communicator().synchronize();
    rank.barrier();
    receive(rank, ticket);
    round.combine.run(round.dispatch.handle);
    round.verify();
  });
}

}  // namespace
}  // namespace shuttle::test
