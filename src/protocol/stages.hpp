// The stages, and the ones that each call runs. Both back ends walk these lists.
#pragma once

#include <cstdint>

#include "protocol/low_latency/combine_receive.hpp"
#include "protocol/low_latency/combine_send.hpp"
#include "protocol/low_latency/dispatch_receive.hpp"
#include "protocol/low_latency/dispatch_send.hpp"
#include "protocol/low_latency/gated_send.hpp"
#include "protocol/low_latency/membership.hpp"
#include "protocol/sync/connect_check.hpp"
#include "protocol/sync/mask_changes.hpp"
#include "protocol/sync/refuse.hpp"
#include "protocol/throughput/balance/assign.hpp"
#include "protocol/throughput/balance/balance.hpp"
#include "protocol/throughput/combine/combine.hpp"
#include "protocol/throughput/dispatch/deliver.hpp"
#include "protocol/throughput/dispatch/dispatch.hpp"
#include "protocol/throughput/layout.hpp"
#include "protocol/throughput/list_experts.hpp"
#include "protocol/throughput/plan/plan.hpp"
#include "protocol/throughput/spread_weights.hpp"

namespace shuttle::protocol::stage {

/// Which mode's mover a stage needs.
enum class Moves : std::uint8_t { kNothing, kThroughputRows, kLowLatencyRows };

template <Variant V>
struct NoScratch {};

/// What a back end must give each block of a stage. `run` takes the block, the mover, the context,
/// the arguments, the block's scratch and the warp's, less those that the stage does not have.
template <typename A, template <Variant> typename S = NoScratch, Moves kM = Moves::kNothing>
struct Stage {
  using Args = A;
  static constexpr Moves kMoves = kM;
  /// Whether it has the variant `Unmasked` for that format.
  static constexpr bool specialises(const Format& /*format*/) { return false; }
  template <Variant V>
  using Context = protocol::Context<V>;
  template <Variant V>
  using Scratch = S<V>;
  template <Variant V>
  using WarpScratch = NoScratch<V>;
};

/// One that moves rows between ranks, in place where it can.
template <typename A, template <Variant> typename S>
struct Transfer : Stage<A, throughput::Peers, Moves::kThroughputRows> {
  template <Variant V>
  using Context = HeapContext<V>;
  template <Variant V>
  using WarpScratch = S<V>;
};

struct Layout : Stage<throughput::LayoutArgs, throughput::LayoutScratch> {
  SHUTTLE_HD static void run(auto&&... all) { throughput::run_layout(all...); }
};
struct ListExperts : Stage<throughput::ListExpertsArgs> {
  SHUTTLE_HD static void run(auto&&... all) { throughput::run_list_experts(all...); }
};
struct SpreadWeights : Stage<throughput::SpreadWeightsArgs> {
  SHUTTLE_HD static void run(auto&&... all) { throughput::run_spread_weights(all...); }
};
struct Balance : Stage<throughput::BalanceArgs, throughput::BalanceScratch> {
  SHUTTLE_HD static void run(auto&&... all) { throughput::run_balance(all...); }
};
struct Assign : Stage<throughput::BalanceArgs, throughput::AssignScratch> {
  SHUTTLE_HD static void run(auto&&... all) { throughput::run_assign(all...); }
};
struct Plan : Stage<throughput::PlanArgs, throughput::PlanScratch> {
  SHUTTLE_HD static void run(auto&&... all) { throughput::run_plan(all...); }
};
struct Dispatch : Transfer<throughput::DispatchArgs, throughput::DispatchScratch> {
  SHUTTLE_HD static void run(auto&&... all) { throughput::run_dispatch(all...); }
};
struct Deliver : Stage<throughput::DispatchArgs> {
  SHUTTLE_HD static void run(auto&&... all) { throughput::run_deliver(all...); }
};
struct Combine : Transfer<throughput::CombineArgs, throughput::CombineScratch> {
  SHUTTLE_HD static void run(auto&&... all) { throughput::run_combine(all...); }
};
struct CombineTerms : Transfer<throughput::CombineArgs, throughput::TermScratch> {
  SHUTTLE_HD static void run(auto&&... all) { throughput::run_combine(all...); }
};

struct Membership : Stage<low_latency::MembershipArgs> {
  SHUTTLE_HD static void run(auto&&... all) { low_latency::run_membership(all...); }
};
struct DispatchSend
    : Stage<low_latency::DispatchArgs, low_latency::DispatchSendScratch, Moves::kLowLatencyRows> {
  static constexpr bool specialises(const Format& format) { return format.in_dispatch; }
  SHUTTLE_HD static void run(auto&&... all) { low_latency::run_dispatch_send(all...); }
};
struct DispatchReceive : Stage<low_latency::DispatchArgs, low_latency::DispatchReceiveScratch,
                               Moves::kLowLatencyRows> {
  // It only copies, so that one serves every format.
  static constexpr bool specialises(const Format& format) {
    return format.id == Quantization::kNone;
  }
  SHUTTLE_HD static void run(auto&&... all) { low_latency::run_dispatch_receive(all...); }
};
using ReturnsRows = Stage<low_latency::CombineArgs, NoScratch, Moves::kLowLatencyRows>;
struct GatedSend : ReturnsRows {
  template <Variant V>
  using Scratch = low_latency::GatedSendScratch;
  SHUTTLE_HD static void run(auto&&... all) { low_latency::run_gated_send(all...); }
};
struct CombineSend : ReturnsRows {
  template <Variant V>
  using Scratch = low_latency::CombineSendScratch;
  static constexpr bool specialises(const Format& format) { return format.in_combine; }
  SHUTTLE_HD static void run(auto&&... all) { low_latency::run_combine_send(all...); }
};
struct CombineReceive
    : Stage<low_latency::CombineArgs, low_latency::CombineReceiveScratch, Moves::kLowLatencyRows> {
  static constexpr bool specialises(const Format& format) { return format.in_combine; }
  SHUTTLE_HD static void run(auto&&... all) { low_latency::run_combine_receive(all...); }
};

struct Refuse : Stage<RefuseArgs> {
  SHUTTLE_HD static void run(auto&&... all) { run_refuse(all...); }
};
struct ConnectCheck : Stage<ConnectCheckArgs> {
  SHUTTLE_HD static void run(auto&&... all) { run_connect_check(all...); }
};
struct Masks : Stage<MaskArgs> {
  SHUTTLE_HD static void run(auto&&... all) { run_masks(all...); }
};

/// How many of a GPU's blocks a stage can keep busy. It is correct with any number, from one on.
struct Work {
  std::int64_t items;
  std::int64_t per_block = 1;
  /// Such a stage leaves one SM free, where another communicator's send can run. Two ranks that
  /// start their streams in different orders would otherwise wait for each other.
  bool awaits_sends = false;
  int max_blocks = INT32_MAX;  // A limit that the caller has set for this stage alone.
};
/// In place of that, for a stage that must run on exactly one block.
struct OneBlock {};

/// The stage that moves a dispatch's or a combine's rows.
void for_transfer(const GroupContext& context, auto stage, const auto& args, auto run) {
  if (args.part == throughput::Part::kAfterHandshake) {
    auto handshake = args;
    handshake.part = throughput::Part::kHandshake;
    run(stage, handshake, OneBlock{});
  }
  // Across nodes a rank may relay any number of tokens, however few it has itself.
  run(stage, args,
      Work{context.spans_nodes() ? INT32_MAX : args.routes.tokens + args.header.rows_held});
}

// Each of these calls `run(stage, args, work)` for the stages of one call, in order.

void for_each(const GroupContext& /*context*/, const throughput::LayoutArgs& args, auto run) {
  run(Layout{}, args, Work{args.ids.tokens, 512});
}

void for_each(const GroupContext& /*context*/, const throughput::ListExpertsArgs& args, auto run) {
  run(ListExperts{}, args, Work{args.tokens, 32});
}

void for_each(const GroupContext& /*context*/, const throughput::SpreadWeightsArgs& args,
              auto run) {
  run(SpreadWeights{}, args, Work{args.tokens, 32});
}

void for_each(const GroupContext& /*context*/, const throughput::BalanceArgs& args, auto run) {
  run(Balance{}, args, Work{args.runs});
  run(Assign{}, args, Work{args.runs + 1});  // One more block routes the weights.
}

void for_each(const GroupContext& /*context*/, const throughput::PlanArgs& args, auto run) {
  run(Plan{}, args, Work{args.routes.tokens, 256});
}

void for_each(const GroupContext& context, const throughput::DispatchArgs& args, auto run) {
  const std::int64_t rows = args.header.rows_held;
  for_transfer(context, Dispatch{}, args, run);
  // It unpacks each slot, and may have to clear nearly every row, and each expert's padding.
  const std::int64_t to_clear =
      args.tentative || args.clears_spare_rows ? args.split.row_bytes / 128 : 0;
  const int padded = args.routes.alignment > 1 ? args.routes.placement.count(context.rank) : 0;
  run(Deliver{}, args,
      Work{rows * (max<int>(args.record.topk, 1) + to_clear) + padded * 4096, 4096});
}

void for_each(const GroupContext& context, const throughput::CombineArgs& args, auto run) {
  if (args.returns_terms()) {
    for_transfer(context, CombineTerms{}, args, run);
  } else {
    for_transfer(context, Combine{}, args, run);
  }
}

/// The halves of a low-latency call that `args` asks for; `send()` runs the first's stages. With
/// masks, a membership stage comes before each.
void for_each_half(const GroupContext& context, const auto& args, auto run, auto send, auto receive,
                   std::int64_t receive_items) {
  const auto update_membership = [&](bool before_send) {
    if (context.masks)
      run(Membership{}, low_latency::MembershipArgs{args, before_send}, OneBlock{});
  };
  if (args.send) {
    update_membership(/*before_send=*/true);
    send();
  }
  if (args.receive) {
    update_membership(/*before_send=*/false);
    run(receive, args, Work{.items = receive_items, .awaits_sends = true});
  }
}

void for_each(const GroupContext& context, const low_latency::DispatchArgs& args, auto run) {
  constexpr std::int64_t kBlockBytes = 4 * low_latency::kStepBytes;
  const std::int64_t bytes = std::int64_t{args.routes.tokens} * args.row_bytes;
  const std::int64_t index_block = bytes > kBlockBytes ? kBlockBytes : 0;
  const std::int64_t pieces = std::int64_t{args.routes.max_rows} * args.row_split.count;
  const auto send = [&] { run(DispatchSend{}, args, Work{bytes + index_block, kBlockBytes}); };
  for_each_half(context, args, run, send, DispatchReceive{}, pieces);
}

void for_each(const GroupContext& context, const low_latency::CombineArgs& args, auto run) {
  const std::int64_t pieces = std::int64_t{args.routes.max_rows} * args.split.count;
  const std::int64_t parts = max(args.row_bytes / kVectorBytes / low_latency::kMinPartVectors, 1);
  const auto send = [&] {
    if (args.gate.sms > 0)
      run(GatedSend{}, args, Work{.items = pieces, .max_blocks = args.gate.sms});
    run(CombineSend{}, args, Work{pieces});
  };
  for_each_half(context, args, run, send, CombineReceive{}, args.routes.tokens * parts);
}

void for_each(const GroupContext& /*context*/, const RefuseArgs& args, auto run) {
  run(Refuse{}, args, OneBlock{});
}

void for_each(const GroupContext& /*context*/, const ConnectCheckArgs& args, auto run) {
  run(ConnectCheck{}, args, OneBlock{});
}

void for_each(const GroupContext& /*context*/, const MaskArgs& args, auto run) {
  run(Masks{}, args, OneBlock{});
}

}  // namespace shuttle::protocol::stage
