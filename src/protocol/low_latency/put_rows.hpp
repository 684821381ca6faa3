// How a send reaches other nodes. It prepares rows and lists in its *outbox*, and the port copies
// them to the area that they land in: the target's own on a mesh, and on rails that of the rail
// peer in the target's node. The outboxes take turns as the areas do, and are free for the same
// reason.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/low_latency/packet_layout.hpp"

namespace shuttle::protocol::low_latency {

/// A write from the outbox to an area, by offsets within those.
struct RowPut {
  int first_hop;
  int bytes;
  std::int64_t from;
  std::int64_t to;
};

SHUTTLE_HD std::byte* send_buffer(const Call& call) {
  const NetworkView& network = call.context().network();
  return network.rdma_buffers[call.context().local_rank()] +
         network.layout.send_buffer(call.epoch());
}

/// Sends `count` parcels, which `row_put_at(i)` describes. If eager, they must have been sealed.
template <Warp W, typename RowPutAt>
SHUTTLE_HD void put_rows(const W& warp, const Call& call, int count, RowPutAt row_put_at) {
  const Context& context = call.context();
  const RdmaLayout& layout = context.network().layout;
  const bool signalled =
      !context.flagged_packets() && !SHUTTLE_FAULT(signal_counts_only_the_header);
  call.send_each(warp, count, [&](int i) -> Put {
    const RowPut row_put = row_put_at(i);
    return {row_put.first_hop, row_put.bytes, layout.send_buffer(call.epoch()) + row_put.from,
            layout.staging_buffer(call.epoch()) + row_put.to,
            signalled ? SignalOp::of(layout.sent_signal(call.epoch(), context.rank)) : SignalOp{}};
  });
  for (const int i : strided(warp, signalled ? count : 0)) {
    context.state().network.writes[row_put_at(i).first_hop].add(1);
  }
}

SHUTTLE_HD void withdraw_net_header(const Call& call, int target) {
  if (!SHUTTLE_FAULT(net_header_not_withdrawn)) call.net_header_for(target).packed_header.epoch = 0;
}

/// Sends this rank's cover to every rank of the other nodes. Unless eager, it must come after all
/// the call's parcels: the cover for each lander itself brings its bell up to a whole call.
///
/// The outbox is reused without a masked rank's word, perhaps under writes that it has yet to take.
/// So with masks the cover is read after the parcels, and is withdrawn before any such reuse.
template <ThreadSet C>
SHUTTLE_HD void put_net_headers(const C& threads, const Call& call) {
  const Context& context = call.context();
  const RdmaLayout& layout = context.network().layout;
  const int local_ranks = context.local_ranks();
  for (const int step : strided(threads, context.ranks - local_ranks)) {
    const int target = wrap(context.local_peer(local_ranks) + step, context.ranks);
    const int first_hop = context.first_hop(target);
    if (!call.reaches(target)) continue;
    if (context.masked(target)) withdraw_net_header(call, target);  // Lost during this send.
    SignalOp signal_op;
    if (context.flagged_packets()) {
      store_whole(&call.net_header_for(target).flag, PacketFlag::of(call.epoch()));
    } else {
      const int other_headers = context.on_rails() ? local_ranks - 1 : 0;
      signal_op = SignalOp::of(
          layout.sent_signal(call.epoch(), context.rank),
          first_hop != target
              ? 1
              : kWholeCall - other_headers - context.state().network.writes[first_hop].swap(0));
    }
    call.send({first_hop, sizeof(NetHeader), layout.net_header(Side::kOut, call.epoch(), target),
               layout.net_header(Side::kIn, call.epoch(), context.pair_index(context.rank, target)),
               signal_op,
               /*fenced=*/context.masking() && !SHUTTLE_FAULT(net_header_not_fenced)});
  }
}

}  // namespace shuttle::protocol::low_latency
