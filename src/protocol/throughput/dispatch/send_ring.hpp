// The rings from which ranks pull a dispatch's rows. A relay has one in its own window for each of
// its sources: itself, and its rail peer in every other node. It writes each token that comes into
// its node there once, whichever local peers receive it.
//
// The ring's *pullers* are the other local ranks that get any of the source's tokens and do not
// receive in place. Each is signalled for every slot, looks there whether the token is one of its
// own, and returns a credit. A slot is free again when all of them have.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/throughput/ring.hpp"

namespace shuttle::protocol::throughput {

/// The send rings take a third of the window, or one slot each if that is more. The rest holds the
/// records of a rank that receives in place, and so bounds the batch for which it can.
constexpr RingShape fit_send_rings(std::int64_t window_bytes, int ranks, int nodes,
                                   int content_bytes) {
  // There are signals for as many slots as each ring of a combine could have.
  const RingShape one = RingShape::fit(window_bytes / 3 / nodes * ranks, ranks, content_bytes);
  return {max<int>(one.slots, 1), one.slot_bytes};
}

/// In the window of local rank `relay`, for the source in `node`. The slot's signals are those of
/// the Ring from that relay to each puller.
template <Variant V>
SHUTTLE_HD std::byte* send_slot(const Context<V>& context, RingShape shape, int node, int relay,
                                int slot) {
  const std::int64_t number = node * shape.slots + slot;
  return context.window(relay) + number * shape.slot_bytes;
}

}  // namespace shuttle::protocol::throughput
