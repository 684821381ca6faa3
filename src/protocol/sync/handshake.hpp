// The handshake that opens every collective call. No rank touches another's rows before all have
// posted their headers and found that they agree.
#pragma once

#include <cstdint>
#include <utility>

#include "protocol/sync/completion.hpp"
#include "protocol/sync/refuse.hpp"

namespace shuttle::protocol {
namespace detail {

/// The signal that holds `peer`'s refusal mark for this rank. On rails a node's ranks share one,
/// which is safe because marks differ between ranks only with masks, and rails have none.
template <Variant V>
SHUTTLE_HD Signal& refusals_of(const Context<V>& context, int peer) {
  const int local_rank = context.local_rank_of(peer);
  if (context.same_node(peer)) return context.peer_signals().refused[local_rank];
  const NetworkView& network = context.network();
  return network.signals[network.all_pairs ? context.local_rank() : local_rank]
                        [network.layout.refusal_signal(peer)];
}

/// Whether `peer` has refused the call of that number, or a later one. If so, its earlier calls
/// have arrived: each RDMA buffer that they land in has its own refusal signal, which its proxy
/// raises after the signals of those calls.
template <Variant V>
SHUTTLE_HD bool has_refused(const Context<V>& context, int peer, std::uint64_t sequence) {
  const std::uint64_t mark = refusal_mark(sequence);
  if (!refusals_of(context, peer).reached(mark)) return false;
  if (context.same_node(peer)) return true;
  const NetworkView& network = context.network();
  return network.signals[context.local_rank_of(peer)][network.layout.refusal_signal(peer)].reached(
      mark);
}

/// Waits briefly for the text of a refusal, which the rank's next header can overtake on the
/// network. The call fails whether or not the text arrives.
template <Variant V>
SHUTTLE_HD void await_reason(const Context<V>& context, int peer, std::uint64_t sequence) {
  constexpr std::uint64_t kLongestNanos = 200'000'000;
  if (!context.spans_nodes()) return;
  const std::uint64_t end = now_ns() + kLongestNanos;
  for (std::uint64_t polls = 0; !has_refused(context, peer, sequence) && now_ns() < end;)
    back_off(++polls);
}

/// Fails the call, and returns true, if a rank refused it, or if ranks made calls of different
/// modes and enough headers have arrived to tell which ranks are in the minority.
template <Variant V>
SHUTTLE_COLD bool ranks_diverged(Call<V> call) {
  const Context<V>& context = call.context();
  const bool low_latency = is_low_latency(call.operation());
  const Call other(context, low_latency ? Operation::kPlan : Operation::kLowLatencyDispatch);
  // A receive may come after further calls, so it reads its number from its own header.
  const std::uint64_t sequence =
      call_number(low_latency ? call.field(context.rank, Field::kSequence) : call.sequence());
  int voters = 0;
  int here = 0;
  int elsewhere = 0;
  int stray = 0;                // The first rank that is in a call of the other mode.
  bool stray_is_first = false;  // Whether that is the first voter.
  for (const int peer : range(context.ranks)) {
    if (call.ignores(peer)) continue;
    // A refusal may be of a later call. It then came after this call's signal, so that signal is
    // read last. A header of the other mode may also be of a later call, and have overtaken this
    // call's on the network, so its number is checked.
    const bool refused = has_refused(context, peer, sequence);
    const bool switched =
        other.opened(peer) && call_number(other.field(peer, Field::kSequence)) <= sequence;
    if (peer == context.rank || call.opened(peer)) {
      ++here;
    } else if (refused && call.tolerates_loss() && refusals_of(context, peer).read() % 2 != 0) {
      lose(context, peer, Mask::kOutOfStep);  // It has gone on without this rank.
      continue;
    } else if (refused) {
      call.raise({.cause = Cause::kRefused, .culprit = peer});
      return true;
    } else if (switched && elsewhere++ == 0) {
      stray = peer;
      stray_is_first = voters == 0;
    }
    ++voters;
  }
  const bool decided = 2 * max(here, elsewhere) > voters || here + elsewhere == voters;
  if (elsewhere == 0 || !decided) return false;

  // In a tie the lowest rank is right, as in `majority`.
  const bool odd = elsewhere > here || (elsewhere == here && stray_is_first);
  const std::int64_t theirs = other.field(stray, Field::kOperation);
  const auto mine = static_cast<std::int64_t>(call.operation());
  call.raise({.cause = Cause::kMismatch,
              .field = Field::kOperation,
              .culprit = odd ? context.rank : stray,
              .other_rank = odd ? stray : context.rank,
              .value = odd ? mine : theirs,
              .expected = odd ? theirs : mine});
  return true;
}

SHUTTLE_HD bool is_stale(Operation operation, std::int64_t handle) {
  return operation != Operation::kPlan && operation != Operation::kBalance && handle == 0;
}

SHUTTLE_HD bool acceptable(const CallHeader& theirs, const CallHeader& mine) {
  std::int64_t difference = 0;
  SHUTTLE_UNROLL
  for (int i = 0; i < kFields; ++i) difference |= theirs.fields[i] ^ mine.fields[i];
  return difference == 0 && theirs.rows_needed <= theirs.rows_held &&
         !is_stale(static_cast<Operation>(theirs[Field::kOperation]), theirs[Field::kHandle]);
}

/// The lowest rank among those that hold the most common value of `field`.
template <Variant V>
SHUTTLE_COLD int majority(const Call<V>& call, Field field) {
  int best = 0;
  int best_votes = 0;
  for (const int rank : range(call.context().ranks)) {
    if (2 * best_votes > call.context().ranks) break;
    if (call.ignores(rank)) continue;
    int votes = 0;
    for (const int voter : range(call.context().ranks)) {
      votes += !call.ignores(voter) && call.field(voter, field) == call.field(rank, field) ? 1 : 0;
    }
    if (votes > best_votes) {
      best = rank;
      best_votes = votes;
    }
  }
  return best;
}

template <ThreadGroup T, Variant V>
SHUTTLE_HD void post_in_node(const T& group, const Call<V>& call, const CallHeader& header) {
  const Context<V>& context = call.context();
  for (const int step : strided(group, context.ranks)) {
    HeaderMessage& header_message = call.header_message(context.rank, context.staggered(step));
    header_message.header = header;
    header_message.posted.post(call.epoch());
  }
}

/// One copy of the header serves all: local peers read it in this rank's RDMA buffer, and the ranks
/// of another node in that of its rail peer there.
template <Block B, Variant V>
SHUTTLE_HD void post_in_rdma_buffers(const B& block, const Call<V>& call, const CallHeader& header,
                                     int counts) {
  if (warp_in_block(block) != 0) return;
  const Context<V>& context = call.context();
  const RdmaLayout& layout = context.network().layout;
  const int signal = layout.header_signal(call.epoch(), context.node());
  if (is_leader(block)) {
    call.header_message(context.rank).header = header;
    context.network().signals[context.local_rank()][signal].post(call.headers_of_parity());
  }
  call.send_each(block.warp(), context.nodes() - 1, [&](int step) {
    return along_rail(context, step, layout.header_message(call.epoch(), context.node()),
                      HeaderMessage::bytes(counts), SignalOp::of(signal));
  });
}

/// Records how long this thread's missing headers have been awaited, since `start` or else from
/// now. Returns the start.
template <ThreadSet C, Variant V>
SHUTTLE_COLD std::uint64_t record_waits(C threads, Call<V> call, std::uint64_t start) {
  const std::uint64_t now = now_ns();
  if (start == 0) return now;
  for (const int peer : strided(threads, call.context().ranks)) {
    if (call.opened(peer) || call.ignores(peer)) continue;
    call.context().state().flight_recorder.write_wait(call.operation(), call.epoch(), peer,
                                                      now - start);
  }
  return start;
}

}  // namespace detail

/// Why the headers are not acceptable. Every rank has the same ones, and so names the same culprit.
template <Variant V>
SHUTTLE_COLD Fault diagnose(Call<V> call) {
  const int ranks = call.context().ranks;
  for (const int i : range(kFields)) {
    const auto field = static_cast<Field>(i);
    const int model = detail::majority(call, field);
    const std::int64_t expected = call.field(model, field);
    for (const int rank : range(ranks)) {
      if (call.ignores(rank)) continue;
      const std::int64_t value = call.field(rank, field);
      if (field == Field::kHandle && detail::is_stale(call.operation(), value)) {
        return {.cause = Cause::kStaleHandle, .culprit = rank};
      }
      if (value == expected) continue;
      // Only a refusal puts a rank ahead.
      if (field == Field::kSequence && call_number(value) != call_number(expected)) {
        const int culprit = call_number(value) > call_number(expected) ? rank : model;
        detail::await_reason(call.context(), culprit,
                             min(call_number(value), call_number(expected)));
        return {.cause = Cause::kRefused, .culprit = culprit};
      }
      return {.cause = Cause::kMismatch,
              .field = field,
              .culprit = rank,
              .other_rank = model,
              .value = value,
              .expected = expected};
    }
  }
  int rank = 0;
  while (rank + 1 < ranks && call.header_message(rank).header.rows_needed <=
                                 call.header_message(rank).header.rows_held) {
    ++rank;
  }
  const CallHeader& header = call.header_message(rank).header;
  return {.cause = Cause::kCapacity,
          .culprit = rank,
          .value = header.rows_held,
          .expected = header.rows_needed};
}

/// Waits for the headers of this thread's part of the ranks. False if the call has failed. One
/// block of the rank `keeps_time`: in the flight recorder, and in the caller's `waits` if there are
/// any.
template <ThreadSet C, Variant V>
[[nodiscard]] SHUTTLE_HD bool await_headers(const C& threads, const Call<V>& call, bool keeps_time,
                                            std::int64_t* waits = nullptr) {
  constexpr std::uint32_t kPollsPerRecord = 16;  // A wait that is soon over never reads the clock.
  SpinWait spin_wait;
  std::uint64_t start = 0;
  for (std::int64_t polled = now_ticks();;) {
    const std::int64_t since = std::exchange(polled, now_ticks());
    int late = -1;
    for (const int peer : strided(threads, call.context().ranks)) {
      if (call.opened(peer) || call.ignores(peer)) continue;
      if (late < 0) late = peer;
      if (keeps_time && waits != nullptr) waits[peer] += polled - since;
    }
    if (late < 0) return true;
    if (keeps_time && (spin_wait.polls() + 1) % kPollsPerRecord == 0)
      start = detail::record_waits(threads, call, start);
    if (spin_wait.full_check_due(call) && detail::ranks_diverged(call)) return false;
    if (!spin_wait.keep_waiting(call, late, Phase::kHeader)) return false;
  }
}

/// Returns whether the call may go on; the whole block gets the same answer, and may then read
/// every rank's header.
///
/// Exactly one block of the rank `posts_header`. The header's signal covers all that the block
/// wrote before, its `counts` included. Being in stream order, it also says that the rank's
/// tensors, its window and its RDMA rings are ready for peers.
template <Block B, Variant V>
SHUTTLE_HD bool handshake(const B& block, const Call<V>& call, CallHeader header,
                          const CallRecord& call_record, bool posts_header, int counts = 0) {
  const Context<V>& context = call.context();
  header[Field::kSequence] = static_cast<std::int64_t>(call.sequence());
  header[Field::kOperation] = static_cast<std::int64_t>(call.operation());
  if (!block.all(!call.failed())) return false;

  if (posts_header && context.spans_nodes()) {
    detail::post_in_rdma_buffers(block, call, header, counts);
  } else if (posts_header) {
    detail::post_in_node(block, call, header);
  }

  if (posts_header && is_leader(backwards(block))) call.record_call(call_record);

  bool arrived = await_headers(block, call, posts_header);
  bool accepted = true;
  for (const int peer : strided(block, arrived ? context.ranks : 0)) {
    accepted = accepted && detail::acceptable(call.header_message(peer).header, header);
  }
  // A rank that comes after its peers gave up still finds all their headers. It must not write to
  // their memory.
  if (is_leader(block) && call.abort_received()) arrived = false;
  if (!block.all(arrived)) return false;
  if (block.all(accepted)) return true;
  if (is_leader(block)) call.raise(diagnose(call));
  return false;
}

}  // namespace shuttle::protocol
