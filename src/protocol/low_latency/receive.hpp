// How every low-latency receive starts and ends. It waits for the peers' sends, never their
// receives.
#pragma once

#include <cstdint>

#include "protocol/low_latency/staging_order.hpp"
#include "protocol/sync/handshake.hpp"

namespace shuttle::protocol::low_latency {

/// The receive of the call that holds a ticket.
class Receive {
 public:
  SHUTTLE_HD Receive(const Context& context, Operation operation, const Exchange& args)
      : args_(args),
        ticket_(context.state().tickets[args.ticket]),
        call_(context, operation, ticket_.epoch) {}

  [[nodiscard]] SHUTTLE_HD const Call& call() const { return call_; }
  /// The area in which the rows of `source` lie.
  [[nodiscard]] SHUTTLE_HD std::byte* area(int source) const {
    return call_.context().area(call_.context().landing_of(source), call_.epoch());
  }

  /// Waits for every rank's send. False if the call has failed.
  template <Block B>
  [[nodiscard]] SHUTTLE_HD bool await_sends(const B& block) const {
    bool arrived = !leads(backwards(block)) || may_receive(is_clerk(block));
    arrived = block.all(arrived && await_headers(block, call_, is_clerk(block), args_.waits));
    if (!call_.context().eager()) admit_next_kernel();  // Else the rows are yet to be awaited.
    return arrived;
  }

  /// The same, unless the muster has done it.
  template <Block B>
  [[nodiscard]] SHUTTLE_HD bool has_sends(const B& block) const {
    if (!call_.context().masking()) return await_sends(block);
    admit_next_kernel();
    return block.all(!call_.failed());
  }

  /// Whether all ranks made this call, with the handle that `handle()` names. All blocks come to
  /// the same answer. If they did, the call still fails if a member has a `finding` other than -1,
  /// with which it then calls `raise`. One barrier serves for both questions.
  template <Team T, typename Handle, typename Raise>
  [[nodiscard]] SHUTTLE_HD bool agreed(const T& team, Handle handle, int finding,
                                       Raise raise) const {
    const Context& context = call_.context();

    bool same = true;
    for (const int peer : share(backwards(team), context.ranks)) {
      if (context.masked(peer)) continue;
      const Brief theirs = call_.brief(peer);
      const std::uint64_t sequence = call_.brief(context.rank).sequence;
      const std::uint64_t id = handle();
      same &= theirs.terms == args_.terms && theirs.sequence == sequence && theirs.handle == id &&
              id != 0;
    }
    if (team.all(same && finding < 0)) return true;
    if (team.all(same)) {
      if (finding >= 0) raise(finding);
      team.sync();  // The fault is on record before the leader holds the stream.
      return false;
    }
    if (!leads(team)) return false;
    const Brief& mine = call_.brief(context.rank);
    if (mine.terms != args_.terms) {
      raise_out_of_turn(call_);  // The ticket is that of another call.
    } else if (mine.handle != handle()) {
      call_.raise({.cause = Cause::kStaleHandle, .culprit = context.rank});
    } else {
      call_.raise(diagnose(call_));
    }
    return false;
  }

  /// Fails the call unless no member has a suspect.
  template <Team T>
  [[nodiscard]] SHUTTLE_HD bool accepts(const T& team, int suspect) const {
    if (suspect >= 0) call_.reject(suspect);
    return team.all(suspect < 0);
  }

  /// Closes the ticket, and returns whether the call counts as received. A deadline can pass for
  /// one block and not for another, so the first to say decides for all.
  // NOLINTNEXTLINE(modernize-use-nodiscard): a combine has no use for the answer.
  SHUTTLE_HD bool settle(bool received) const {
    call_.context().state().in_flight.clear_bits(flight_bits(args_.ticket, call_.epoch()));
    const auto before = ticket_.status.replace(
        TicketState::kOpen, received ? TicketState::kReceived : TicketState::kLost);
    return before == TicketState::kOpen ? received : before == TicketState::kReceived;
  }

  /// For a block that gave up: whether the clerk had all the sends, and so counts on its rows.
  template <Team T>
  [[nodiscard]] SHUTTLE_HD bool overruled(const T& team) const {
    if (call_.context().masking()) return false;  // The muster decided for all.
    if (!team.all(!leads(team) || (settle(false) && area_intact()))) return false;
    for (const int peer : share(team, call_.context().ranks)) {
      // This needs no deadline: the clerk has seen the signal, and this only acquires it.
      while (!call_.opened(peer)) back_off(0);
    }
    team.sync();
    return true;
  }

 private:
  /// A peer reuses the area only after this rank has sent two more calls.
  [[nodiscard]] SHUTTLE_HD bool area_intact() const {
    return call_.context().state().sent <= call_.epoch() + 1;
  }

  /// Only the clerk can tell a second receive: it alone marks a ticket as received.
  [[nodiscard]] SHUTTLE_HD bool may_receive(bool clerk) const {
    const bool failed = call_.failed();
    const std::uint32_t status = ticket_.status.read();
    const bool timely = area_intact() && !(clerk && status == TicketState::kReceived);
    if (call_.alarmed() || failed) return false;
    if (!timely) raise_out_of_turn(call_);
    return timely;
  }

  const Exchange& args_;
  TicketState& ticket_;
  Call call_;
};

}  // namespace shuttle::protocol::low_latency
