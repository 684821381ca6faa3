// The membership stage. With masks, one block runs before each send and each receive, and decides
// which ranks take part. All blocks of the stage that follows then see the same set, and none of
// them waits for a peer's call.
//
// A staging buffer is free for the reason in `staging_order.hpp` only if the peer's signal of two
// calls ago has arrived. A receive may have gone on without that signal, so this stage checks it
// again.
#pragma once

#include <cstdint>

#include "protocol/low_latency/receive.hpp"
#include "protocol/low_latency/send.hpp"
#include "protocol/sync/catch_up.hpp"
#include "protocol/sync/rejoin.hpp"

namespace shuttle::protocol::low_latency {

struct MembershipArgs : CommonArgs {
  bool before_send;
};

namespace detail {

/// Only a peer that has just been unmasked can keep this waiting.
template <Variant V>
SHUTTLE_HD bool await_free_staging_buffer(const Call<V>& call, int peer) {
  if (call.epoch() <= 2 || SHUTTLE_FAULT(staging_reused_after_unmasking)) return true;
  const Call earlier(call.context(), call.operation(), call.epoch() - 2);
  SpinWait spin_wait;
  while (!call.ignores(peer) && !earlier.opened(peer)) {
    if (!spin_wait.keep_waiting(call, peer, Phase::kCredit)) return false;
  }
  return true;
}

template <Block B, Variant V>
SHUTTLE_HD void update_before_send(const B& block, const Context<V>& context,
                                   const CommonArgs& args) {
  if (is_leader(block)) skip_missed_calls(context, args.call_record.operation);
  block.sync();  // Every thread must read the epoch that this leaves.
  const Send send(context, args.call_record.operation, args.pending_slot);
  const Call<V>& call = send.call();
  if (!block.all(send.allowed())) return;

  // A peer whose rows the dispatch went without must not be told that they have come back.
  const bool returns = call.operation() == Operation::kLowLatencyCombine &&
                       args.routes.matches(*args.routes.summary, context);
  for (const int peer : strided(block, context.ranks)) {
    if (returns && args.routes.absent[peer]) lose(context, peer, Mask::kOutOfStep);
    if (!context.masked(peer)) catch_up(call, peer);
  }
  for (const int peer : strided(block, context.ranks)) {
    if (peer != context.rank && !await_free_staging_buffer(call, peer)) return;
    if (!context.masked(peer)) {
      context.state().told[peer] = call.epoch();
    } else if (!context.same_node(peer)) {
      withdraw_net_header(call, peer);
      full_fence();  // The NIC must see that before it can see the send buffer change.
    }
  }
}

template <Block B, Variant V>
SHUTTLE_HD void update_before_receive(const B& block, const Context<V>& context,
                                      const CommonArgs& args) {
  const Receive receive(context, args.call_record.operation, args);
  const Call<V>& call = receive.call();
  if (!receive.await_sends(block)) return;
  for (const int peer : strided(block, context.ranks)) {
    if (peer == context.rank || context.masked(peer)) continue;
    if (SHUTTLE_FAULT(stale_packed_header_accepted)) continue;
    if (call.packed_header(peer).epoch != call.epoch()) lose(context, peer, Mask::kOutOfStep);
  }
}

}  // namespace detail

template <Block B, Variant V>
SHUTTLE_HD void run_membership(const B& block, const Context<V>& context,
                               const MembershipArgs& args) {
  pdl_wait();
  if (args.before_send) {
    detail::update_before_send(block, context, args);
  } else {
    detail::update_before_receive(block, context, args);
  }
}

}  // namespace shuttle::protocol::low_latency
