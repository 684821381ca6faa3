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
struct Parcel {
  int lander;
  int bytes;
  std::int64_t from;
  std::int64_t to;
};

SHUTTLE_HD std::byte* outbox(const Call& call) {
  const NetworkView& network = call.context().network();
  return network.docks[call.context().place()] + network.layout.outbox(call.epoch());
}

/// Sends `count` parcels, which `parcel_at(i)` describes. If eager, they must have been sealed.
template <Warp W, typename ParcelAt>
SHUTTLE_HD void ship(const W& warp, const Call& call, int count, ParcelAt parcel_at) {
  const Context& context = call.context();
  const DockLayout& layout = context.network().layout;
  const bool signalled = !context.eager() && !SHUTTLE_FAULT(signal_counts_only_the_header);
  call.send_each(warp, count, [&](int i) -> Write {
    const Parcel parcel = parcel_at(i);
    return {parcel.lander, parcel.bytes, layout.outbox(call.epoch()) + parcel.from,
            layout.area(call.epoch()) + parcel.to,
            signalled ? Chime::of(layout.sent_bell(call.epoch(), context.rank)) : Chime{}};
  });
  for (const int i : share(warp, signalled ? count : 0)) {
    context.state().network.writes[parcel_at(i).lander].add(1);
  }
}

SHUTTLE_HD void withdraw_cover(const Call& call, int target) {
  if (!SHUTTLE_FAULT(net_header_not_withdrawn)) call.cover_for(target).brief.epoch = 0;
}

/// Sends this rank's cover to every rank of the other nodes. Unless eager, it must come after all
/// the call's parcels: the cover for each lander itself brings its bell up to a whole call.
///
/// The outbox is reused without a masked rank's word, perhaps under writes that it has yet to take.
/// So with masks the cover is read after the parcels, and is withdrawn before any such reuse.
template <Crew C>
SHUTTLE_HD void ship_covers(const C& crew, const Call& call) {
  const Context& context = call.context();
  const DockLayout& layout = context.network().layout;
  const int neighbours = context.neighbours();
  for (const int step : share(crew, context.ranks - neighbours)) {
    const int target = around(context.neighbour(neighbours) + step, context.ranks);
    const int lander = context.lander_for(target);
    if (!call.reaches(target)) continue;
    if (context.masked(target)) withdraw_cover(call, target);  // Lost during this send.
    Chime chime;
    if (context.eager()) {
      store_whole(&call.cover_for(target).tag, Tag::of(call.epoch()));
    } else {
      const int other_covers = context.on_rails() ? neighbours - 1 : 0;
      chime = Chime::of(layout.sent_bell(call.epoch(), context.rank),
                        lander != target ? 1
                                         : kWholeCall - other_covers -
                                               context.state().network.writes[lander].swap(0));
    }
    call.send({lander, sizeof(Cover), layout.cover(Side::kOut, call.epoch(), target),
               layout.cover(Side::kIn, call.epoch(), context.berth(context.rank, target)), chime,
               /*fenced=*/context.masking() && !SHUTTLE_FAULT(net_header_not_fenced)});
  }
}

}  // namespace shuttle::protocol::low_latency
