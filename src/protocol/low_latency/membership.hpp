// With masks, one block runs before each send and each receive, and settles who takes part. All
// blocks of the stage that follows then find the same, and none of them waits for a peer's call.
//
// An area is free for the reason in `staging_order.hpp` only if the peer's signal of two calls ago
// has come. A receive may have gone on without it, so the roll call looks again.
#pragma once

#include <cstdint>

#include "protocol/low_latency/receive.hpp"
#include "protocol/low_latency/send.hpp"
#include "protocol/sync/catch_up.hpp"
#include "protocol/sync/rejoin.hpp"

namespace shuttle::protocol::low_latency {

struct MusterArgs : Exchange {
  bool before_send;
};

namespace detail {

/// Only a peer that has just been unmasked can keep this waiting.
SHUTTLE_HD bool await_free_area(const Call& call, int peer) {
  if (call.epoch() <= 2 || SHUTTLE_FAULT(staging_reused_after_unmasking)) return true;
  const Call earlier(call.context(), call.operation(), call.epoch() - 2);
  Patience patience;
  while (!call.ignores(peer) && !earlier.opened(peer)) {
    if (!patience.keep_waiting(call, peer, Phase::kCredit)) return false;
  }
  return true;
}

template <Block B>
SHUTTLE_HD void call_roll(const B& block, const Context& context, const Exchange& args) {
  if (leads(block)) skip_missed_calls(context, args.outline.operation);
  block.sync();  // Every member must read the epoch that this leaves.
  const Send send(context, args.outline.operation, args.ticket);
  const Call& call = send.call();
  if (!block.all(send.allowed())) return;

  // A peer whose rows the dispatch went without must not be told that they have come back.
  const bool returns = call.operation() == Operation::kLowLatencyCombine &&
                       args.routes.vouched_by(*args.routes.summary, context);
  for (const int peer : share(block, context.ranks)) {
    if (returns && args.routes.absent[peer]) lose(context, peer, Mask::kOutOfStep);
    if (!context.masked(peer)) catch_up(call, peer);
  }
  for (const int peer : share(block, context.ranks)) {
    if (peer != context.rank && !await_free_area(call, peer)) return;
    if (!context.masked(peer)) {
      context.state().told[peer] = call.epoch();
    } else if (!context.is_neighbour(peer)) {
      withdraw_cover(call, peer);
      full_fence();  // The NIC must see that before it can see the outbox change.
    }
  }
}

template <Block B>
SHUTTLE_HD void muster(const B& block, const Context& context, const Exchange& args) {
  const Receive receive(context, args.outline.operation, args);
  const Call& call = receive.call();
  if (!receive.await_sends(block)) return;
  for (const int peer : share(block, context.ranks)) {
    if (peer == context.rank || context.masked(peer)) continue;
    if (SHUTTLE_FAULT(stale_packed_header_accepted)) continue;
    if (call.brief(peer).epoch != call.epoch()) lose(context, peer, Mask::kOutOfStep);
  }
}

}  // namespace detail

template <Block B>
SHUTTLE_HD void run_muster(const B& block, const Context& context, const MusterArgs& args) {
  await_previous_kernel();
  if (args.before_send) {
    detail::call_roll(block, context, args);
  } else {
    detail::muster(block, context, args);
  }
}

}  // namespace shuttle::protocol::low_latency
