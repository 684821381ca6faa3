// Where the messages that a call receives lie. Each function gives no words if that call gets no
// such message.
#pragma once

#include <span>

#include "backend/executor.hpp"
#include "fuzz/scenario.hpp"
#include "protocol/throughput/dispatch/send_ring.hpp"

namespace shuttle::test::fuzz {

using Call = protocol::Call<protocol::AnyGroup>;
using Context = protocol::Context<protocol::AnyGroup>;
using Words = std::span<std::int32_t>;

inline Words words_at(const void* start, std::size_t bytes) {
  return {static_cast<std::int32_t*>(const_cast<void*>(start)), bytes / 4};
}
template <typename T>
Words words_of(const T& object) {
  return words_at(&object, sizeof(T));
}

/// Posts the abort message that the reader would get from `peer`, and returns its Fault.
inline Words post_abort(const Context& context, int peer) {
  const int local_rank = context.local_rank_of(peer);
  protocol::AbortMessage* abort_message = &context.peer_signals().abort_messages[local_rank];
  if (context.same_node(peer)) {
    context.peer_signals().any_abort.post(1);
  } else {
    const protocol::NetworkView& network = context.network();
    abort_message = &network.at<protocol::AbortMessage>(
        local_rank, network.layout.abort_message(context.node_of(peer)));
    network.signals[local_rank][protocol::RdmaLayout::kAnyAbortSignal].post(1);
    network.signals[local_rank][protocol::RdmaLayout::abort_signal(context.node_of(peer))].post(1);
  }
  abort_message->raised.post(1);
  return words_of(abort_message->fault);
}

inline std::byte* ring_slot(const Context& context, const protocol::throughput::CommonArgs& args,
                            const Damage& damage) {
  return protocol::throughput::Ring(context, args.ring, 0, context.node_of(damage.peer),
                                    context.local_rank_of(damage.peer), context.local_rank())
      .slot(damage.item);
}

inline Words locate(const Call& call, const protocol::throughput::PlanArgs& args,
                    const Damage& damage) {
  const int counts = args.routes.by_rank.targets + args.routes.placement.experts;
  return damage.message_kind == MessageKind::kCounts
             ? Words(call.header_message(damage.peer).counts(), counts)
             : Words();
}

inline Words locate(const Call& call, const protocol::throughput::BalanceArgs& args,
                    const Damage& damage) {
  return damage.message_kind == MessageKind::kCounts
             ? Words(call.header_message(damage.peer).counts(), args.ids.placement.experts)
             : Words();
}

inline Words locate(const Call& call, const protocol::throughput::DispatchArgs& args,
                    const Damage& damage) {
  const Context& context = call.context();
  if (damage.message_kind == MessageKind::kTokenMeta) {
    namespace stages = protocol::throughput;
    const int node = context.node_of(damage.peer);
    const std::byte* slot = context.same_node(damage.peer)
                                ? stages::send_slot(context, args.ring, node,
                                                    context.local_rank_of(damage.peer), damage.item)
                                : stages::RdmaRing<protocol::Side::kIn, protocol::AnyGroup>(
                                      context, args.rdma_ring, node, 0)
                                      .slot(damage.item);
    return words_at(slot + args.meta_in_slot(),
                    stages::TokenMeta::bytes(args.record.topk, context.local_ranks()));
  }
  if (damage.message_kind != MessageKind::kRecord || !args.receives_in_place(context)) return {};
  if (damage.item >= args.routes.tokens_between(damage.peer, context.rank)) return {};
  const int token = args.routes.first_token(damage.peer, context.rank) + damage.item;
  return words_at(context.window(context.local_rank()) + args.record_offset(token),
                  args.record.bytes());
}

inline Words locate(const Call& call, const protocol::throughput::CombineArgs& args,
                    const Damage& damage) {
  const Context& context = call.context();
  if (damage.message_kind == MessageKind::kSlotMeta) {
    return words_at(&args.meta(ring_slot(context, args, damage)),
                    args.returns_terms() ? args.term_meta_bytes() : args.meta_bytes());
  }
  if (damage.message_kind != MessageKind::kGatherList || context.same_node(damage.peer)) return {};
  const protocol::throughput::RdmaRing<protocol::Side::kOut, protocol::AnyGroup> rdma_ring(
      context, args.rdma_ring, context.node_of(damage.peer), 0);
  return {rdma_ring.gather_list(damage.item), static_cast<std::size_t>(args.rdma_ring.list_words)};
}

inline Words in_staging(const Call& call, std::byte* slot, int bytes, MessageKind message_kind) {
  if (message_kind == MessageKind::kSlot) return words_at(slot, bytes);
  if (message_kind != MessageKind::kPacketFlag || !call.context().flagged_packets()) return {};
  return words_of(protocol::low_latency::flag_of(slot, 0));
}

inline Words locate(const Call& call, const protocol::low_latency::DispatchArgs& args,
                    const Damage& damage) {
  const Context& context = call.context();
  std::byte* staging =
      context.staging_buffer(context.ingress_local_rank(damage.peer), call.epoch());
  std::byte* list = staging + args.staging.list(context.pair_index(damage.peer, context.rank));
  constexpr int kCounts = Scenario::kLocalExperts + 1;
  if (damage.message_kind == MessageKind::kCounts) {
    return protocol::low_latency::counts_in_lists(context)
               ? words_at(list, 4 * kCounts)
               : Words(&call.node_headers(context.rank).counts[damage.peer * kCounts], kCounts);
  }
  const int token = damage.item % args.routes.max_tokens;
  if (damage.message_kind == MessageKind::kEntry) {
    return words_at(list + args.staging.entry(token), sizeof(protocol::low_latency::Entry));
  }
  const bool of_list = damage.message_kind == MessageKind::kPacketFlag && damage.item % 2 == 1;
  return in_staging(call, of_list ? list : staging + args.staging.slot(damage.peer, token),
                    args.wire_bytes(), damage.message_kind);
}

inline Words locate(const Call& call, const protocol::low_latency::CombineArgs& args,
                    const Damage& damage) {
  const Context& context = call.context();
  const int token = damage.item % args.routes.max_tokens;
  const std::int64_t offset =
      context.masks ? args.staging.in_source_region(damage.peer, token, 0, 0)
                    : args.staging.origin(context.local_rank()) + args.staging.slot(token, 0);
  return in_staging(
      call, context.staging_buffer(context.ingress_local_rank(damage.peer), call.epoch()) + offset,
      args.row_bytes + args.staging.bounds_bytes(args.hidden), damage.message_kind);
}

template <typename Args>
Words find_message(const Call& call, const Args& args, const Damage& damage) {
  if (damage.message_kind == MessageKind::kAbort) return post_abort(call.context(), damage.peer);
  if (damage.message_kind != MessageKind::kHeader) return locate(call, args, damage);
  if (!is_low_latency(call.operation())) return words_of(call.header_message(damage.peer).header);
  return call.context().spans_nodes() ? words_of(call.net_header(damage.peer))
                                      : words_of(call.packed_header(damage.peer));
}

}  // namespace shuttle::test::fuzz
