// How a low-latency send reaches other nodes. It prepares rows and lists in its *send buffer*, and
// the port copies them to the staging buffer of their first hop: the target itself on a full mesh,
// and on rails the rail peer in the target's node. The send buffers rotate as the staging buffers
// do, and are free for the same reason; see `staging_order.hpp`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/low_latency/packet_layout.hpp"

namespace shuttle::protocol::low_latency {

/// A put from the send buffer to a staging buffer, by offsets within those.
struct RowPut {
  int first_hop;
  int bytes;
  std::int64_t from;
  std::int64_t to;
};

template <Variant V>
SHUTTLE_HD std::byte* send_buffer(const Call<V>& call) {
  const NetworkView& network = call.context().network();
  return network.rdma_buffers[call.context().local_rank()] +
         network.layout.send_buffer(call.epoch());
}

/// Issues `count` puts, which `row_put_at(i)` describes. With flagged packets, their flags must
/// have been written. Otherwise each raises the call's signal by 1, unless the port lets the
/// header's signal vouch for them all.
template <Warp W, Variant V, typename RowPutAt>
SHUTTLE_HD void put_rows(const W& warp, const Call<V>& call, int count, RowPutAt row_put_at) {
  const Context<V>& context = call.context();
  const RdmaLayout& layout = context.network().layout;
  const bool signalled = !context.flagged_packets() &&
                         context.network().port.signal_order == SignalOrder::kNone &&
                         !SHUTTLE_FAULT(signal_counts_only_the_header);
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

template <Variant V>
SHUTTLE_HD void withdraw_net_header(const Call<V>& call, int target) {
  if (!SHUTTLE_FAULT(net_header_not_withdrawn)) call.net_header_for(target).packed_header.epoch = 0;
}

/// Sends this rank's NetHeader to every rank of the other nodes. Without flagged packets it must
/// come after all of the call's other puts have been issued: the header for each first hop adds
/// what brings that rank's signal to `kWholeCall`. The port sees it after them too, whichever block
/// or kernel issued them: this block has acquired every other's arrival, and a gated send has
/// ended.
///
/// The send buffer is reused without waiting for a masked rank, perhaps while puts to that rank
/// have yet to read it. So with masks the header is fenced, which makes the NIC read it after the
/// rows, and it is withdrawn before any such reuse. Rows that were overwritten then never arrive
/// with a valid header.
template <ThreadSet C, Variant V>
SHUTTLE_HD void put_net_headers(const C& threads, const Call<V>& call) {
  const Context<V>& context = call.context();
  const RdmaLayout& layout = context.network().layout;
  const int local_ranks = context.local_ranks();
  for (const int step : strided(threads, context.ranks - local_ranks)) {
    const int target = wrap(context.local_peer(local_ranks) + step, context.ranks);
    const int first_hop = context.first_hop(target);
    if (!call.reaches(target)) continue;
    if (context.masked(target)) withdraw_net_header(call, target);  // Lost during this send.
    SignalOp signal_op;
    bool fenced = context.masking() && !SHUTTLE_FAULT(net_header_not_fenced);
    if (context.flagged_packets()) {
      store_whole(&call.net_header_for(target).flag, PacketFlag::of(call.epoch()));
    } else {
      const int other_headers = context.on_rails() ? local_ranks - 1 : 0;
      signal_op = SignalOp::of(
          layout.sent_signal(call.epoch(), context.rank),
          first_hop != target
              ? 1
              : kWholeCall - other_headers - context.state().network.writes[first_hop].swap(0));
      fenced |= context.network().port.signal_order == SignalOrder::kIfFenced &&
                !SHUTTLE_FAULT(only_signal_not_fenced);
    }
    call.send({first_hop, sizeof(NetHeader), layout.net_header(Side::kOut, call.epoch(), target),
               layout.net_header(Side::kIn, call.epoch(), context.pair_index(context.rank, target)),
               signal_op, fenced});
  }
}

}  // namespace shuttle::protocol::low_latency
