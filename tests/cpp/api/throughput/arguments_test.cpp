// Arguments that a rank refuses by itself.
#include <gtest/gtest.h>

#include <bit>
#include <cstdint>

#include "support/calls.hpp"

namespace shuttle::test {
namespace {

struct Mistake {
  std::string phrase;
  void (*make)(Round&);
};

/// Rank 0 makes each mistake in a `call` that rank 1 never enters, so an error that waited for a
/// peer would be a timeout instead.
void expect_refused(Order order, void (*call)(Round&), const std::vector<Mistake>& mistakes,
                    const DispatchSpec& payload = {.scales = ScaleSpec{}}) {
  const RoundCase reference({.tokens = {5, 5}, .order = order}, payload);
  run_ranks(2, [&](Rank& rank) {
    Round sound = Round::prepare(rank, reference);
    sound.run_and_verify();
    if (rank.index() == 1) return;
    for (const Mistake& mistake : mistakes) {
      Round round = sound;
      mistake.make(round);
      expect_error({ErrorCode::kInvalidArgument, 0, {mistake.phrase}}, [&] { call(round); });
    }
    sound.dispatch.verify();  // A refused call writes nothing.
    sound.combine.verify();
  });
}

void plan(Round& round) { round.plan.run(); }
void dispatch(Round& round) { round.dispatch.run(round.plan.handle); }
void combine(Round& round) { round.combine.run(round.plan.handle); }

const void* misalign(const void* data) { return static_cast<const std::byte*>(data) + 4; }

TEST(Arguments, OfAPlan) {
  expect_refused(
      Order::kRankMajor, plan,
      {{"tokens is -1", [](auto& round) { round.plan.routing.tokens = -1; }},
       {"tokens is 16777217", [](auto& round) { round.plan.routing.tokens = kMaxTokens + 1; }},
       {"tokens is 4294967301", [](auto& round) { round.plan.routing.tokens += 1LL << 32; }},
       {"experts is 0", [](auto& round) { round.plan.routing.experts = 0; }},
       {"experts is 4097", [](auto& round) { round.plan.routing.experts = kMaxExperts + 1; }},
       {"top-k is 0", [](auto& round) { round.plan.routing.ids->topk = 0; }},
       {"top-k is 33", [](auto& round) { round.plan.routing.ids->topk = kMaxTopK + 1; }},
       {"ids are float32", [](auto& round) { round.plan.routing.ids->type = Type::kFloat32; }},
       {"ids is null", [](auto& round) { round.plan.routing.ids->data = nullptr; }},
       {"no routing", [](auto& round) { round.plan.routing.ids.reset(); }},
       {"max_rows is -1", [](auto& round) { round.plan.routing.max_rows = -1; }},
       {"order is rank-major", [](auto& round) { round.plan.routing.alignment = 8; }}});
  expect_refused(Order::kExpertMajor, plan,
                 {{"alignment is 0", [](auto& round) { round.plan.routing.alignment = 0; }},
                  {"alignment is 65537",
                   [](auto& round) { round.plan.routing.alignment = kMaxAlignment + 1; }},
                  {"ids alone", [](auto& round) { round.plan.routing.token_in_rank = nullptr; }}});
}

TEST(Arguments, OfAPlanThatDrops) {
  expect_refused(
      Order::kRankMajor, plan,
      {{"pass max_rows", [](auto& round) { round.plan.routing.overflow = Overflow::kDrop; }},
       {"not one of Overflow",
        [](auto& round) {
          round.plan.routing.overflow = std::bit_cast<Overflow>(std::uint8_t{2});
        }},
       {"tokens_per_expert cannot tell of dropped rows", [](auto& round) {
          round.plan.routing.overflow = Overflow::kDrop;
          round.plan.routing.max_rows = 4;
          round.plan.routing.tokens_per_expert = round.plan.handle.counts;
        }}});
}

TEST(Arguments, OfADispatch) {
  expect_refused(
      Order::kRankMajor, dispatch,
      {{"hidden size is 0", [](auto& round) { round.dispatch.input.hidden = 0; }},
       {"multiple of 8 elements", [](auto& round) { round.dispatch.input.hidden = 7; }},
       {"hidden size is 4611686018427387904",
        [](auto& round) { round.dispatch.input.hidden = 1LL << 62; }},
       {"x is null", [](auto& round) { round.dispatch.input.x = nullptr; }},
       {"align it to 16",
        [](auto& round) { round.dispatch.input.x = misalign(round.dispatch.input.x); }},
       {"scales are int64", [](auto& round) { round.dispatch.input.scales->type = Type::kInt64; }},
       {"scales per token is -1", [](auto& round) { round.dispatch.input.scales->columns = -1; }},
       {"weights but no expert ids", [](auto& round) { round.dispatch.input.ids.reset(); }},
       {"handle's memory is null", [](auto& round) { round.plan.handle = {}; }}});
  expect_refused(Order::kExpertMajor, dispatch,
                 {{"token_rows is null", [](auto& round) { round.plan.handle.token_rows = {}; }}});
}

TEST(Arguments, OfADispatchThatQuantizes) {
  const DispatchSpec payload{.hidden = 256, .quantization = Quantization::kPlain};
  expect_refused(
      Order::kRankMajor, dispatch,
      {{"pass bfloat16 for FP8", [](auto& round) { round.dispatch.input.type = Type::kFloat16; }},
       {"multiple of 128", [](auto& round) { round.dispatch.input.hidden = 192; }},
       {"is unknown",
        [](auto& round) {
          round.dispatch.input.quantization = std::bit_cast<Quantization>(std::uint8_t{200});
        }},
       {"cannot send LogFMT",
        [](auto& round) { round.dispatch.input.quantization = Quantization::kLogFmt; }},
       {"needs a global scale",
        [](auto& round) { round.dispatch.input.quantization = Quantization::kNvFp4; }},
       {"has scales already",
        [](auto& round) {
          round.dispatch.input.scales = Scales{round.dispatch.input.x, Type::kFloat32, 1, 1};
        }},
       {"output for scales is null", [](auto& round) { round.dispatch.output.scales = nullptr; }},
       {"column stride is -1", [](auto& round) { round.dispatch.output.scale_column_stride = -1; }},
       {"column stride is",
        [](auto& round) {
          round.dispatch.output.scale_column_stride = round.plan.handle.rows - 1;
        }},
       {"cannot be multiplied by factors",
        [](auto& round) {
          round.dispatch.output.factors = RowFactors{round.dispatch.output.weights};
        }}},
      payload);
  expect_refused(Order::kRankMajor, plan,
                 {{"multiple of 128",
                   [](auto& round) {
                     round.plan.routing.payload.emplace(round.dispatch.input).hidden = 192;
                   }}},
                 payload);
}

TEST(Arguments, OfADispatchWithFactors) {
  expect_refused(
      Order::kExpertMajor, dispatch,
      {{"cannot be multiplied by factors",
        [](auto& round) { round.dispatch.input.type = Type::kByte; }},
       {"factors is null", [](auto& round) { round.dispatch.output.factors->factors = nullptr; }},
       {"combine's input is null",
        [](auto& round) { round.dispatch.output.factors->combined_rows = nullptr; }},
       {"gradients is null",
        [](auto& round) { round.dispatch.output.factors->gradients = nullptr; }}},
      {.outputs = {{.factors = true, .gradients = true}}});
}

TEST(Arguments, OfACombine) {
  expect_refused(
      Order::kExpertMajor, combine,
      {{"cannot be summed", [](auto& round) { round.combine.input.type = Type::kFloat8E4M3; }},
       {"top-k is 3 but was 2", [](auto& round) { round.combine.input.topk = 3; }},
       {"weights is null", [](auto& round) { round.combine.input.weights = nullptr; }},
       {"a bias is at address",
        [](auto& round) { round.combine.input.biases[1] = misalign(round.combine.input.x); }}});
}

TEST(Arguments, OfATentativeDispatch) {
  const RoundCase reference({.tokens = {0}});
  run_ranks(1, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    round.plan.run();
    expect_error({ErrorCode::kInvalidArgument, 0, {"the handle awaits no counts"}}, [&] {
      rank.communicator().dispatch(round.plan.handle, round.dispatch.input, {.tentative = true},
                                   rank.launch());
    });
    round.run_and_verify();
  });
}

TEST(Arguments, OfALaunch) {
  const RoundCase reference({.tokens = {5}});
  run_ranks(1, [&](Rank& rank) {
    Round round = Round::prepare(rank, reference);
    rank.set_sms(-1);
    expect_error({ErrorCode::kInvalidArgument, 0, {"sms is -1"}}, [&] { round.plan.run(); });
    rank.set_sms(1'000'000);  // More than there are is not a mistake: it is an upper bound.
    round.run_and_verify();
  });
}

}  // namespace
}  // namespace shuttle::test
