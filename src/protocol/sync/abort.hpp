// How a fault reaches the host and every rank. A rank tells its neighbours and its rail peers, and
// each of those that is waiting passes it on in the same way.
#pragma once

#include <cstdint>

#include "protocol/sync/masks.hpp"
#include "protocol/sync/net_put.hpp"

namespace shuttle::protocol {

/// The text of the last call that `peer` refused.
SHUTTLE_HD SharedReason& reason_of(const Context& context, int peer) {
  const int place = context.place_of(peer);
  if (context.is_neighbour(peer)) return context.controls[place]->state.reason;
  const NetworkView& network = context.network();
  return network.at<SharedReason>(place, network.layout.reason(context.node_of(peer)));
}

namespace detail {

SHUTTLE_HD void write_alarm(Alarm& alarm, const Mailbox& record, std::uint64_t position) {
  alarm.fault = record.fault;
  for (const int i : below(record.fault.cause == Cause::kRefused ? kReasonWords : 0)) {
    alarm.reason[i].write(record.reason[i]);
  }
  // A receive that had no send can be at position 0, which would read as no alarm.
  alarm.raised.post(greater<std::uint64_t>(position, 1));
}

SHUTTLE_HD void alarm_rail(const Context& context, std::uint64_t position) {
  const NetworkView& network = context.network();
  const std::int64_t offset = network.layout.alarm(context.node());
  write_alarm(network.at<Alarm>(context.place(), offset), *context.mailbox, position);
  const Chime own = Chime::of(DockLayout::alarm_bell(context.node()));
  for (const int step : below(context.nodes() - 1)) {
    // If the port is stuck, the other nodes time out.
    if (!put(context, along_rail(context, step, offset, sizeof(Alarm), own)) ||
        !put(context, along_rail(context, step, offset, 0, Chime::of(DockLayout::kAnyAlarmBell)))) {
      return;
    }
  }
}

}  // namespace detail

/// Fails this rank in the call at `position`, unless it has failed already. A rank that only heard
/// of the fault passes it on too: its neighbours must know that it has stopped before its caller is
/// free to reuse the memory that they may still read.
SHUTTLE_COLD void sound_alarm(const Context& context, std::uint64_t position, Fault fault,
                              SharedReason& reason) {
  if (context.state().failed.swap(1) != 0) return;
  Mailbox& mailbox = *context.mailbox;
  mailbox.fault = fault;
  for (const int i : below(fault.cause == Cause::kRefused ? kReasonWords : 0)) {
    mailbox.reason[i] = reason[i].read();
  }
  for (const int place : below(context.neighbours())) {
    Inbox& inbox = context.inbox(place);
    detail::write_alarm(inbox.alarms[context.place()], mailbox, position);
    inbox.any_alarm.post(1);
  }
  context.state().journal.copy_to(mailbox.journal, context.ranks);
  mailbox.failed.post(1);
  if (context.spans_nodes()) detail::alarm_rail(context, position);
  full_fence();  // Whoever sees a later write of this rank's also sees the alarm.
}

/// The call in which a rank looks for alarms.
struct Standpoint {
  std::uint64_t position;
  bool carries_on;  // Without a rank that is lost.
};

namespace detail {

/// A peer that failed in a later call did its part of this one, which can still succeed.
SHUTTLE_HD bool adopt(const Context& context, Standpoint here, int from, Alarm& alarm) {
  const std::uint64_t raised = alarm.raised.read();
  if (raised == 0 || raised > here.position) return false;
  const Cause cause = alarm.fault.cause;
  const bool lost = cause == Cause::kTimeout || cause == Cause::kEnded || cause == Cause::kAborted;
  if (here.carries_on && (lost || context.masked(from))) {
    lose(context, from, Mask::kEnded);
    return false;
  }
  Fault fault = alarm.fault;
  if (!fault.sound(context.ranks)) {
    fault = {.cause = Cause::kCorrupt,
             .operation = fault.operation,
             .culprit = from,
             .reporter = context.rank};
  }
  sound_alarm(context, here.position, fault, alarm.reason);
  return true;
}

}  // namespace detail

/// Fails this rank if a neighbour has failed by this call, and returns whether it did.
SHUTTLE_HD bool adopt_neighbours_alarm(const Context& context, Standpoint here) {
  for (const int place : below(context.neighbours())) {
    if (detail::adopt(context, here, context.neighbour(place), context.inbox().alarms[place]))
      return true;
  }
  return false;
}

/// The same out of line, for a stage's own body.
SHUTTLE_COLD bool heed_neighbours(const Context& context, Standpoint here) {
  return adopt_neighbours_alarm(context, here);
}

/// The same for other nodes. It looks into every dock: the neighbour that an alarm landed on may
/// not be in a call.
SHUTTLE_HD bool adopt_distant_alarm(const Context& context, Standpoint here) {
  const NetworkView& network = context.network();
  for (const int place : below(context.neighbours())) {
    if (here.carries_on && context.masked(context.neighbour(place))) continue;
    Signal* bells = network.bells[place];
    for (const int node :
         below(bells[DockLayout::kAnyAlarmBell].reached(1) ? context.nodes() : 0)) {
      if (bells[DockLayout::alarm_bell(node)].reached(1) &&
          detail::adopt(context, here, context.rank_at(node, place),
                        network.at<Alarm>(place, network.layout.alarm(node)))) {
        return true;
      }
    }
  }
  return false;
}

/// For one thread of a stage that leaves a failed call's results. The stage lasts, so that no later
/// work on its stream sees them, until the caller knows of the failure. No host code follows a
/// graph's replay that could be told, so that lasts until the watchdog has ended the process,
/// unless the caller has aborted and so knows what it gets.
SHUTTLE_COLD void hold_stream(const Context& context) {
  constexpr std::uint64_t kLongestNanos = 20'000'000'000;  // The watchdog acts well before.
  constexpr std::uint64_t kPollsPerCheck = 256;            // Of the host's memory.
  Mailbox& mailbox = *context.mailbox;
  if (!(context.captured ? context.exits_on_graph_fault : context.holds_on_fault)) return;
  Notice& known = context.captured ? mailbox.aborted : mailbox.released;
  if (known.read() != 0) return;
  (context.captured ? mailbox.halted : mailbox.held).post(context.launch + std::uint64_t{1});
  Counter<std::uint32_t>& over = context.state().hold_over[context.captured ? 1 : 0];
  const std::uint64_t end = now_ns() + kLongestStopNanos;
  const std::uint64_t end_if_running = mailbox.running_ns.read() + kLongestNanos;
  for (std::uint64_t polls = 1; over.read() == 0; back_off(++polls)) {
    if (polls % kPollsPerCheck != 0) continue;
    if (known.read() != 0 || mailbox.running_ns.read() > end_if_running || now_ns() > end)
      over.write(1);
  }
}

}  // namespace shuttle::protocol
