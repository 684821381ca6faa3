// Calls that fail: every rank gets the same error, and no result looks plausible.
//
// Of four ranks in two nodes, the one at fault has a local peer, a rail peer, and one that is
// neither.
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "support/calls.hpp"
#include "support/cluster.hpp"

namespace shuttle::test {
namespace {

using std::to_string;

using Failure = ClusterTest;

INSTANTIATE_TEST_SUITE_P(, Failure,
                         testing::Values(Cluster{}, Cluster{2, 2}, Cluster{2, 2, Topology::kRails}),
                         testing::PrintToStringParamName());

RoundCase four_ranks(Order order = Order::kRankMajor) {
  return RoundCase({.tokens = {6, 9, 7, 5},
                    .topk = 3,
                    .order = order,
                    .ranks_per_node = Failure::GetParam().node_size},
                   {.scales = ScaleSpec{}});
}

TEST_P(Failure, BadIdNamesItsTokenAndValueOnEveryRank) {
  for (const RouteBy route_by : {RouteBy::kIds, RouteBy::kLayout}) {
    for (const std::int64_t id : {std::int64_t{8}, std::int64_t{-2}, (std::int64_t{1} << 32) + 1}) {
      RoundCase reference(
          {.tokens = {6, 700, 7, 5}, .experts = 8, .topk = 2, .route_by = route_by});
      reference.routing.ranks[1].ids[2 * 5 + 1] = id;
      reference.routing.ranks[1].ids.back() = 99;  // Only the first is reported.
      const ExpectedError error{
          ErrorCode::kBadExpertId, 1, {"token 5 of rank 1", "id " + to_string(id) + " in slot 1"}};
      run_ranks(4, [&](Rank& rank) {
        Round round = Round::prepare(rank, reference);
        expect_failure(rank, error, [&] { round.plan.run(); });
      });
    }
  }
}

TEST_P(Failure, BadIdThatOnlyDispatchSeesFailsEveryRank) {
  for (const std::int64_t id : {std::int64_t{8}, std::int64_t{-2}, (std::int64_t{1} << 32) + 1}) {
    RoundCase reference({.tokens = {6, 9, 7, 5}, .route_by = RouteBy::kOwnMask});
    RankRouting& spoilt = reference.routing.ranks[1];
    // Dispatch reads the ids of those tokens only that it sends.
    const auto sent =
        std::ranges::find(spoilt.token_in_rank.begin() + 4, spoilt.token_in_rank.end(), 1);
    ASSERT_NE(sent, spoilt.token_in_rank.end());
    const auto token = (sent - spoilt.token_in_rank.begin()) / 4;
    spoilt.ids[2 * token + 1] = id;
    const ExpectedError error{
        ErrorCode::kBadExpertId,
        1,
        {"token " + to_string(token) + " of rank 1", "id " + to_string(id) + " in slot 1"}};
    run_ranks(4, [&](Rank& rank) {
      Round round = Round::prepare(rank, reference);
      round.plan.routing.ids.reset();
      round.plan.run();
      rank.barrier();
      expect_failure(rank, error, [&] { round.dispatch.run(round.plan.handle); });
      round.dispatch.expect_poisoned();
    });
  }
}

TEST_P(Failure, MismatchOfAPlanNamesTheOddRankOut) {
  const RoundCase reference = four_ranks();
  for (int odd = 0; odd < 4; ++odd) {
    const ExpectedError error{
        ErrorCode::kMismatch, odd, {"number of experts is 9 on rank " + to_string(odd) + " but 8"}};
    run_ranks(4, [&](Rank& rank) {
      Round round = Round::prepare(rank, reference);
      if (rank.index() == odd) round.plan.routing.experts = 9;
      expect_failure(rank, error, [&] { round.plan.run(); });
    });
  }
}

TEST_P(Failure, MismatchOfAnAnnouncedPayloadFailsThePlanItself) {
  const RoundCase reference = four_ranks();
  run_ranks(4, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    DispatchInput& payload = round.plan.routing.payload.emplace(round.dispatch.input);
    round.run_and_verify();
    rank.barrier();
    if (rank.index() == 2) payload.hidden = 32;
    // With no synchronize, since the point is that even a GPU's host hears of it in the call.
    expect_error({ErrorCode::kMismatch, 2, {"hidden size is 32 on rank 2 but 64"}},
                 [&] { round.plan.run(); });
  });
}

TEST_P(Failure, MismatchOfADispatchNamesTheFieldAndPoisonsTheResults) {
  const std::vector<std::pair<std::string, void (*)(DispatchInput&)>> changes{
      {"dtype is float16 on rank 0 but bfloat16", [](auto& input) { input.type = Type::kFloat16; }},
      {"scale dtype is int32 on rank 0 but float32",
       [](auto& input) { input.scales->type = Type::kInt32; }}};
  const RoundCase reference = four_ranks();
  for (const auto& change : changes) {
    run_ranks(4, [&](Rank& rank) {
      Round round = Round::prepare(rank, reference);
      round.plan.run();
      if (rank.index() == 0) change.second(round.dispatch.input);
      expect_failure(rank, {ErrorCode::kMismatch, 0, {change.first}},
                     [&] { round.dispatch.run(round.plan.handle); });
      round.dispatch.expect_poisoned();
      round.plan.expect_zero_counts();
    });
  }
}

TEST_P(Failure, MismatchOfTheQuantizationPoisonsScalesOfEitherLayoutAndGradients) {
  const RoutingSpec routing = four_ranks().routing.spec;
  const RoundCase usual(routing, {.hidden = 256,
                                  .quantization = Quantization::kPlain,
                                  .outputs = {{.column_padding = 3}, {}}});
  DispatchSpec other = usual.dispatch.spec;
  other.quantization = Quantization::kPowerOfTwo;
  const DispatchSpec backward{.hidden = 256, .outputs = {{.factors = true, .gradients = true}}};
  for (const RoundCase& odd : {RoundCase(routing, other), RoundCase(routing, backward)}) {
    run_ranks(4, [&](Rank& rank) {
      Round round = Round::prepare(rank, rank.index() == 2 ? odd : usual);
      round.plan.run();
      expect_failure(rank, {ErrorCode::kMismatch, 2, {"on rank 2"}},
                     [&] { round.dispatch.run(round.plan.handle); });
      round.dispatch.expect_poisoned();
    });
  }
}

TEST_P(Failure, MismatchOfACombineGivesBothHiddenSizes) {
  const RoundCase usual = four_ranks();
  const RoundCase narrow(usual.routing.spec, {}, {.hidden = 32});
  run_ranks(4, [&](Rank& rank) {
    Round round = Round::prepare(rank, rank.index() == 2 ? narrow : usual);
    round.plan.run();
    expect_failure(rank, {ErrorCode::kMismatch, 2, {"hidden size is 32 on rank 2 but 64"}},
                   [&] { round.combine.run(round.plan.handle); });
    round.combine.expect_poisoned();
  });
}

TEST_P(Failure, MismatchOfTheKindOfCall) {
  const RoundCase reference = four_ranks();
  run_ranks(4, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    round.plan.run();
    expect_failure(rank, {ErrorCode::kMismatch, 1, {"the call is combine on rank 1"}}, [&] {
      const Handle& handle = round.plan.handle;
      rank.index() == 1 ? round.combine.run(handle) : round.dispatch.run(handle);
    });
  });
}

TEST_P(Failure, MismatchOfHandlesThatHaveTheSameShape) {
  const RoundCase reference = four_ranks();
  run_ranks(4, [&](Rank& rank) {
    Round first = Round::prepare(rank, reference);
    Round second = Round::prepare(rank, reference);
    first.plan.run();
    second.plan.run();
    expect_failure(rank, {ErrorCode::kMismatch, 1, {"handle of rank 1 is from another dispatch"}},
                   [&] { first.combine.run((rank.index() == 1 ? second : first).plan.handle); });
  });
}

TEST_P(Failure, HandleInExpertMajorOrderNeedsADispatchBeforeACombine) {
  const RoundCase reference = four_ranks(Order::kExpertMajor);
  run_ranks(4, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    round.plan.run();
    expect_failure(rank,
                   {ErrorCode::kInvalidArgument, 0, {"not from a dispatch that it completed"}},
                   [&] { round.combine.run(round.plan.handle); });
    round.combine.expect_poisoned();
  });
}

TEST(Handle, OfASmallerGroupFailsADispatchWhichStaysWithinItsMemory) {
  if (on_gpu()) GTEST_SKIP() << "CPU only: on a GPU the harness has one size of group at a time";
  // A handle's tables grow with the group, so those of 8 ranks would end far beyond this one.
  constexpr std::size_t kBeyond = 4096;
  run_ranks(8, [&](Rank& rank) {
    const auto gather_alone = [](auto mine, auto all) { std::ranges::copy(mine, all.begin()); };
    Communicator alone(0, 1, gather_alone, test_options(0));
    const Routing routing{
        .tokens = 1,
        .experts = 8,
        .ids = ExpertIds{rank.store(pack_ids({0}, Type::kInt64)), Type::kInt64, 1}};
    const std::size_t bytes = alone.handle_bytes(routing);
    std::byte* memory = rank.store(Bytes(bytes + kBeyond, kBlank));
    const Handle handle = alone.plan(routing, memory);

    const DispatchInput input{.x = rank.store(Bytes(16)), .hidden = 8};
    const Output x(rank, "dispatched x", 16);
    expect_failure(rank, {ErrorCode::kInvalidArgument, 0, {"handle"}},
                   [&] { rank.communicator().dispatch(handle, input, {.x = x.data()}); });
    x.expect_poisoned();
    EXPECT_TRUE(rank.device().download(memory + bytes, kBeyond) == Bytes(kBeyond, kBlank))
        << "written beyond the handle";
  });
}

TEST_P(Failure, CapacityOneRowTooFewFailsEveryRankWithinBounds) {
  for (const Order order : {Order::kRankMajor, Order::kExpertMajor}) {
    const RoutingSpec routing{.tokens = {6, 9, 7, 5}, .order = order, .spare_rows = 0};
    RoundCase reference(routing);
    const std::int64_t room = --reference.routing.ranks[2].rows_held;
    reference.dispatch = DispatchCase(reference.routing, {});
    const ExpectedError error{
        ErrorCode::kCapacity,
        2,
        {"rank 2 has " + to_string(room + 1) + " rows", "room for " + to_string(room)}};
    run_ranks(4, [&](Rank& rank) {
      Round round = Round::prepare(rank, reference);
      round.plan.run();
      expect_failure(rank, error, [&] { round.dispatch.run(round.plan.handle); });
      round.dispatch.expect_poisoned();
    });
  }
}

TEST_P(Failure, CapacityStillFailsARankThatDoesNotDropBesideOneThatDoes) {
  RoundCase reference({.tokens = {6, 9, 7, 5}, .spare_rows = 0, .room_percent = {50, {}, {}, {}}});
  const std::int64_t room = --reference.routing.ranks[2].rows_held;
  reference.dispatch = DispatchCase(reference.routing, {});
  run_ranks(4, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    round.plan.run();
    expect_failure(rank, {ErrorCode::kCapacity, 2, {"room for " + to_string(room)}},
                   [&] { round.dispatch.run(round.plan.handle); });
    round.dispatch.expect_poisoned();
  });
}

TEST_P(Failure, IsFinalAndRetiresTheHeap) {
  const RoundCase reference = four_ranks();
  const ExpectedError error{ErrorCode::kMismatch, 1, {"dtype", "cannot be used again"}};
  run_ranks(4, [&](Rank& rank) {
    Communicator& communicator = rank.communicator();
    Round round = Round::prepare(rank, reference);
    round.plan.run();
    if (rank.index() == 1) round.combine.input.type = Type::kFloat16;
    expect_failure(rank, error, [&] { round.combine.run(round.plan.handle); });

    expect_error(error, [&] { communicator.check(); });
    expect_error(error, [&] { communicator.synchronize(); });
    expect_error(error, [&] { round.dispatch.run(round.plan.handle); });
    expect_error(error, [&] { round.plan.run(); });
    EXPECT_EQ(communicator.allocate_in_heap(1), nullptr);
  });
}

/// Rank 1 makes `call` only after the others have given up on it.
void check_late_rank(Place place, const std::function<void(Round&, const Handle&)>& call,
                     const std::function<void(Round&)>& expect_poisoned) {
  const RoundCase reference = four_ranks();
  Options impatient = test_options();
  impatient.timeout_seconds = 0.3;
  const ExpectedError error{ErrorCode::kTimeout, 1, {"0.3 s for rank 1 to enter the call"}};
  run_ranks(4, [&](Rank& rank) {
    // The handle comes from a communicator with a long timeout, so that a busy machine cannot fail
    // the plan.
    Round earlier = Round::prepare(rank, reference);
    earlier.plan.run();
    rank.connect(impatient);
    Round round = Round::prepare(rank, reference, place);
    for (const bool late : {false, true}) {
      if (late == (rank.index() == 1)) {
        expect_failure(rank, error, [&] { call(round, earlier.plan.handle); });
        expect_poisoned(round);
      }
      rank.barrier();
    }
    expect_poisoned(round);  // The late rank found every header, and still wrote to nobody.
  });
}

TEST_P(Failure, TimeoutOfADispatchNamesTheLateRankWhichThenWritesNothing) {
  for (const Place place : {Place::kHeap, Place::kOrdinary}) {
    check_late_rank(
        place, [](Round& round, const Handle& handle) { round.dispatch.run(handle); },
        [](Round& round) { round.dispatch.expect_poisoned(); });
  }
}

TEST_P(Failure, TimeoutOfACombineNamesTheLateRank) {
  check_late_rank(
      Place::kHeap, [](Round& round, const Handle& handle) { round.combine.run(handle); },
      [](Round& round) { round.combine.expect_poisoned(); });
}

TEST(Timeout, OfAPlanComesFromTheEnvironment) {
  const ScopedVariable timeout("SHUTTLE_TIMEOUT", " 0.2\n");
  const RoundCase reference({.tokens = {4, 4}});
  run_ranks(2, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    if (rank.index() == 0) return;
    const auto start = std::chrono::steady_clock::now();
    expect_failure(rank, {ErrorCode::kTimeout, 0, {"0.2 s for rank 0"}}, [&] { round.plan.run(); });
    const auto waited = std::chrono::steady_clock::now() - start;
    EXPECT_GE(waited, std::chrono::milliseconds(190));
    EXPECT_LT(waited, std::chrono::seconds(10));
  });
}

TEST_P(Failure, WarningNamesALateRankRepeatedlyAndTheCallStillSucceeds) {
  const RoundCase reference = four_ranks();
  Options options = test_options();
  options.warning_seconds = 0.1;
  const auto body = [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    if (rank.index() == 1) std::this_thread::sleep_for(std::chrono::seconds(1));
    round.run_and_verify();
  };
  testing::internal::CaptureStderr();
  run_ranks(4, body, options);
  const std::string printed = testing::internal::GetCapturedStderr();

  SCOPED_TRACE(printed);
  for (const int waiting : {0, 2, 3}) {
    EXPECT_NE(printed.find("shuttle: rank " + to_string(waiting) + ": dispatch: warning:"),
              std::string::npos);
  }
  const std::size_t again = printed.rfind("shuttle: rank 2: dispatch: warning:");
  ASSERT_LT(printed.find("shuttle: rank 2: dispatch: warning:"), again);
  const std::string line = printed.substr(again, printed.find('\n', again) - again);
  EXPECT_TRUE(line.ends_with("s, for rank 1 to enter the call")) << line;
}

TEST_P(Failure, RefusalByOneRankFailsTheOthersWithItsReason) {
  const RoundCase reference = four_ranks();
  run_ranks(4, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    if (rank.index() == 2) {
      rank.communicator().refuse("out of memory", rank.launch());
      return;
    }
    expect_failure(rank, {ErrorCode::kInvalidArgument, 2, {"rank 2 refused", "out of memory"}},
                   [&] { round.plan.run(); });
  });
}

TEST_P(Failure, RefusalOfABadArgumentReachesThePeers) {
  const RoundCase reference = four_ranks();
  run_ranks(4, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    round.plan.run();
    if (rank.index() == 1) round.dispatch.input.hidden = 7;
    expect_failure(rank, {ErrorCode::kInvalidArgument, 1, {"hidden size is 7", "multiple of 16"}},
                   [&] { round.dispatch.run(round.plan.handle); });
    if (rank.index() != 1) round.dispatch.expect_poisoned();
  });
}

TEST_P(Failure, RefusalIsNotHiddenByTheRefusersNextCall) {
  const RoundCase reference = four_ranks();
  run_ranks(4, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    round.plan.run();
    if (rank.index() == 0) rank.communicator().refuse("skipping a batch", rank.launch());
    expect_failure(rank, {ErrorCode::kInvalidArgument, 0, {"skipping a batch"}},
                   [&] { round.dispatch.run(round.plan.handle); });
    round.dispatch.expect_poisoned();
  });
}

TEST_P(Failure, RefusalByEveryRankLeavesTheCommunicatorUsable) {
  const RoundCase reference = four_ranks();
  run_ranks(4, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    round.plan.run();
    rank.communicator().refuse("nothing to do", rank.launch());
    DispatchCall bad = round.dispatch;
    bad.input.hidden = 7;
    expect_error({ErrorCode::kInvalidArgument, rank.index(), {"hidden size is 7"}},
                 [&] { bad.run(round.plan.handle); });
    round.run_and_verify();
  });
}

}  // namespace
}  // namespace shuttle::test
