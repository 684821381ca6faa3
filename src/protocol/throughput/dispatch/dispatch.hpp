// Dispatch's first stage, which moves the rows. A token crosses the network once for each of its
// nodes, along its source's rail, and goes from there to its final rows.
#pragma once

#include "protocol/throughput/dispatch/forwarder.hpp"
#include "protocol/throughput/dispatch/receiver.hpp"
#include "protocol/throughput/dispatch/sender.hpp"

namespace shuttle::protocol {

template <Block B, Mover M>
SHUTTLE_HD void run_dispatch(const B& block, M& mover, const Context& context,
                             const DispatchArgs& args, Peers& peers, DispatchScratch& scratch) {
  const Call call(context, Operation::kDispatch);
  Header header = args.full_header(context);
  if (!args.receives_in_place(context)) header.x_offset = kNotInHeap;
  if (!agree(block, call, header, args.outline, /*speaks=*/block.index() == 0)) return;

  const auto header_at = [&](int place) -> const Header& {
    return call.letter(context.neighbour(place)).header;
  };
  const auto ringed = [&](int host, int /*agent*/) {
    return header_at(host).x_offset == kNotInHeap;
  };
  const auto reach = [&](int place) -> Tensors {
    const Header& theirs = header_at(place);
    if (theirs.x_offset == kNotInHeap)
      return place == context.place() ? Tensors{args.x_out, args.scales_out} : Tensors{};
    return {context.heap(place) + theirs.x_offset,
            DispatchArgs::stages_scales(theirs) ? args.staged_scales(context, place)
                                                : context.heap(place) + theirs.scales_offset};
  };
  const auto sound = [&](int place) {
    return args.fits_in_place(context, place, header_at(place));
  };
  if (!meet_peers(block, call, args, sound, reach, ringed, peers)) return;
  mover.acquire();

  const auto warp = block.warp();
  const int start = context.rank + 1 + warp_index(block);
  const DispatchRole<decltype(block.warp()), M> role(warp, mover, call, args, peers, scratch);
  Sender sender(role);
  Receiver receiver(role, window_rings(block, context, peers), start);
  if (context.spans_nodes()) {
    Forwarder forwarder(role, start);
    work(warp, call, receiver, forwarder, sender);
    count_traffic(context, forwarder.traffic());
  } else {
    work(warp, call, receiver, sender);
  }

  mover.flush();  // The next stage's `done` says that every row has arrived, not just left.
  count_traffic(context, sender.traffic());
}

}  // namespace shuttle::protocol
