// The stage for what the host does to the masks: the caller's changes and queries, and the loss of
// a peer that the host itself waited for.
#pragma once

#include <cstdint>

#include "protocol/sync/rejoin.hpp"

namespace shuttle::protocol {

struct MaskArgs {
  enum Action : std::uint8_t { kRead, kMask, kUnmask, kClear, kRejoin, kLose };

  Action action;
  int peer = 0;
  std::int32_t* out = nullptr;  // kRead. [ranks]: 1 where masked.
  // kLose: the peer has not taken the puts of that call by its deadline.
  Operation operation{};
  PeerState peer_state{};
};

namespace detail {

/// A call that cannot go on without the peer fails, as if its own wait had expired.
template <Variant V>
SHUTTLE_HD void lose_or_fail(const Context<V>& context, const MaskArgs& args) {
  const Call call(context, args.operation);
  if (call.tolerates_loss()) return lose(context, args.peer, Mask::kTimedOut);
  call.raise({.cause = Cause::kTimeout,
              .phase = Phase::kDelivery,
              .peer_state = args.peer_state,
              .culprit = args.peer,
              .other_rank = args.peer,
              .value = static_cast<std::int64_t>(context.timeout_ns)});
}

}  // namespace detail

template <ThreadSet C, Variant V>
SHUTTLE_HD void run_masks(const C& threads, const Context<V>& context, const MaskArgs& args) {
  for (const int peer : strided(threads, args.action == MaskArgs::kRead ? context.ranks : 0)) {
    args.out[peer] = static_cast<std::int32_t>(context.state().masked[peer].read());
  }
  if (!is_leader(threads)) return;
  if (args.action == MaskArgs::kMask) set_mask(context, args.peer, Mask::kByCaller);
  if (args.action == MaskArgs::kUnmask) set_mask(context, args.peer, Mask::kNone);
  for (const int peer : range(args.action == MaskArgs::kClear ? context.ranks : 0))
    set_mask(context, peer, Mask::kNone);
  if (args.action == MaskArgs::kRejoin) announce_rejoin(context);
  if (args.action == MaskArgs::kLose) detail::lose_or_fail(context, args);
}

}  // namespace shuttle::protocol
