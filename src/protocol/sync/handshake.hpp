// The exchange that opens every collective call. No rank touches another's rows before all have
// posted their headers and found that they belong together.
#pragma once

#include <cstdint>
#include <utility>

#include "protocol/sync/completion.hpp"
#include "protocol/sync/refuse.hpp"

namespace shuttle::protocol {
namespace detail {

/// The mark that is meant for this rank. On rails that is shared, but there are no masks.
SHUTTLE_HD Signal& refusals_of(const Context& context, int peer) {
  const int place = context.place_of(peer);
  if (context.is_neighbour(peer)) return context.inbox().refused[place];
  const NetworkView& network = context.network();
  return network
      .bells[network.all_pairs ? context.place() : place][network.layout.refusal_bell(peer)];
}

/// Whether `peer` has refused the call of that number, or a later one. If so, its earlier calls
/// have come: each dock that they land in has a bell for this, which its proxy rings after theirs.
SHUTTLE_HD bool has_refused(const Context& context, int peer, std::uint64_t sequence) {
  const std::uint64_t mark = refusal_mark(sequence);
  if (!refusals_of(context, peer).reached(mark)) return false;
  if (context.is_neighbour(peer)) return true;
  const NetworkView& network = context.network();
  return network.bells[context.place_of(peer)][network.layout.refusal_bell(peer)].reached(mark);
}

/// A rank's next header can overtake the text of its refusal. The call fails with it or without.
SHUTTLE_HD void await_reason(const Context& context, int peer, std::uint64_t sequence) {
  constexpr std::uint64_t kLongestNanos = 200'000'000;
  if (!context.spans_nodes()) return;
  const std::uint64_t end = now_ns() + kLongestNanos;
  for (std::uint64_t polls = 0; !has_refused(context, peer, sequence) && now_ns() < end;)
    back_off(++polls);
}

/// Fails the call, and returns true, if a rank refused it, or if ranks made calls of different
/// modes and enough have come to tell who is the odd one out.
SHUTTLE_COLD bool parted_ways(Call call) {
  const Context& context = call.context();
  const bool low_latency = is_low_latency(call.operation());
  const Call other(context, low_latency ? Operation::kPlan : Operation::kLowLatencyDispatch);
  // A receive may come after further calls, so it asks its own header for its number.
  const std::uint64_t sequence =
      call_number(low_latency ? call.term(context.rank, Term::kSequence) : call.sequence());
  int voters = 0;
  int here = 0;
  int elsewhere = 0;
  int stray = 0;             // The first that is elsewhere.
  bool stray_leads = false;  // Whether that is the first voter.
  for (const int peer : below(context.ranks)) {
    if (call.ignores(peer)) continue;
    // A refusal may be of a later call. It then came after the signal of this one, which is read
    // last. A later header can overtake on the network, and so must show its number.
    const bool refused = has_refused(context, peer, sequence);
    const bool switched =
        other.opened(peer) && call_number(other.term(peer, Term::kSequence)) <= sequence;
    if (peer == context.rank || call.opened(peer)) {
      ++here;
    } else if (refused && call.carries_on() && refusals_of(context, peer).read() % 2 != 0) {
      lose(context, peer, Mask::kOutOfStep);  // It has gone on without this rank.
      continue;
    } else if (refused) {
      call.raise({.cause = Cause::kRefused, .culprit = peer});
      return true;
    } else if (switched && elsewhere++ == 0) {
      stray = peer;
      stray_leads = voters == 0;
    }
    ++voters;
  }
  const bool decided = 2 * greater(here, elsewhere) > voters || here + elsewhere == voters;
  if (elsewhere == 0 || !decided) return false;

  // In a tie the lowest rank is right, as in `majority`.
  const bool odd = elsewhere > here || (elsewhere == here && stray_leads);
  const std::int64_t theirs = other.term(stray, Term::kOperation);
  const auto mine = static_cast<std::int64_t>(call.operation());
  call.raise({.cause = Cause::kMismatch,
              .term = Term::kOperation,
              .culprit = odd ? context.rank : stray,
              .other_rank = odd ? stray : context.rank,
              .value = odd ? mine : theirs,
              .expected = odd ? theirs : mine});
  return true;
}

SHUTTLE_HD bool is_stale(Operation operation, std::int64_t handle) {
  return operation != Operation::kPlan && handle == 0;
}

SHUTTLE_HD bool acceptable(const Header& theirs, const Header& mine) {
  std::int64_t difference = 0;
  SHUTTLE_UNROLL
  for (int i = 0; i < kTerms; ++i) difference |= theirs.terms[i] ^ mine.terms[i];
  return difference == 0 && theirs.rows_needed <= theirs.rows_held &&
         !is_stale(static_cast<Operation>(theirs[Term::kOperation]), theirs[Term::kHandle]);
}

/// The lowest rank among those that hold the most common value of `term`.
SHUTTLE_COLD int majority(const Call& call, Term term) {
  int best = 0;
  int best_votes = 0;
  for (const int rank : below(call.context().ranks)) {
    if (2 * best_votes > call.context().ranks) break;
    if (call.ignores(rank)) continue;
    int votes = 0;
    for (const int voter : below(call.context().ranks)) {
      votes += !call.ignores(voter) && call.term(voter, term) == call.term(rank, term) ? 1 : 0;
    }
    if (votes > best_votes) {
      best = rank;
      best_votes = votes;
    }
  }
  return best;
}

template <Team T>
SHUTTLE_HD void post_in_node(const T& team, const Call& call, const Header& header) {
  const Context& context = call.context();
  for (const int step : share(team, context.ranks)) {
    Letter& letter = call.letter(context.rank, context.staggered(step));
    letter.header = header;
    letter.posted.post(call.epoch());
  }
}

/// One letter serves all: the neighbours read it in this rank's dock, and other nodes in a copy.
template <Block B>
SHUTTLE_HD void post_in_docks(const B& block, const Call& call, const Header& header, int counts) {
  if (warp_in_block(block) != 0) return;
  const Context& context = call.context();
  const DockLayout& layout = context.network().layout;
  const int bell = layout.letter_bell(call.epoch(), context.node());
  if (leads(block)) {
    call.letter(context.rank).header = header;
    context.network().bells[context.place()][bell].post(call.letters_of_parity());
  }
  call.send_each(block.warp(), context.nodes() - 1, [&](int step) {
    return along_rail(context, step, layout.letter(call.epoch(), context.node()),
                      Letter::bytes(counts), Chime::of(bell));
  });
}

/// Notes how long this member's share of the headers has been awaited, since `start` or else from
/// now. Returns the start.
template <Crew C>
SHUTTLE_COLD std::uint64_t note_waits(C crew, Call call, std::uint64_t start) {
  const std::uint64_t now = now_ns();
  if (start == 0) return now;
  for (const int peer : share(crew, call.context().ranks)) {
    if (call.opened(peer) || call.ignores(peer)) continue;
    call.context().state().journal.write_wait(call.operation(), call.epoch(), peer, now - start);
  }
  return start;
}

}  // namespace detail

/// Why the headers are not acceptable. Every rank has the same ones, and so names the same culprit.
SHUTTLE_COLD Fault diagnose(Call call) {
  const int ranks = call.context().ranks;
  for (const int i : below(kTerms)) {
    const auto term = static_cast<Term>(i);
    const int model = detail::majority(call, term);
    const std::int64_t expected = call.term(model, term);
    for (const int rank : below(ranks)) {
      if (call.ignores(rank)) continue;
      const std::int64_t value = call.term(rank, term);
      if (term == Term::kHandle && detail::is_stale(call.operation(), value)) {
        return {.cause = Cause::kStaleHandle, .culprit = rank};
      }
      if (value == expected) continue;
      // Only a refusal puts a rank ahead.
      if (term == Term::kSequence && call_number(value) != call_number(expected)) {
        const int culprit = call_number(value) > call_number(expected) ? rank : model;
        detail::await_reason(call.context(), culprit,
                             lesser(call_number(value), call_number(expected)));
        return {.cause = Cause::kRefused, .culprit = culprit};
      }
      return {.cause = Cause::kMismatch,
              .term = term,
              .culprit = rank,
              .other_rank = model,
              .value = value,
              .expected = expected};
    }
  }
  int rank = 0;
  while (rank + 1 < ranks &&
         call.letter(rank).header.rows_needed <= call.letter(rank).header.rows_held) {
    ++rank;
  }
  const Header& header = call.letter(rank).header;
  return {.cause = Cause::kCapacity,
          .culprit = rank,
          .value = header.rows_held,
          .expected = header.rows_needed};
}

/// Waits for this member's share of the headers. False if the call has failed. One block of the
/// rank `keeps_time`: in the journal, and in the caller's `waits` if there are any.
template <Crew C>
[[nodiscard]] SHUTTLE_HD bool await_headers(const C& crew, const Call& call, bool keeps_time,
                                            std::int64_t* waits = nullptr) {
  constexpr std::uint32_t kPollsPerNote = 16;  // A wait that is soon over never reads the clock.
  Patience patience;
  std::uint64_t start = 0;
  for (std::int64_t polled = now_ticks();;) {
    const std::int64_t since = std::exchange(polled, now_ticks());
    int late = -1;
    for (const int peer : share(crew, call.context().ranks)) {
      if (call.opened(peer) || call.ignores(peer)) continue;
      if (late < 0) late = peer;
      if (keeps_time && waits != nullptr) waits[peer] += polled - since;
    }
    if (late < 0) return true;
    if (keeps_time && (patience.polls() + 1) % kPollsPerNote == 0)
      start = detail::note_waits(crew, call, start);
    if (patience.survey_due(call) && detail::parted_ways(call)) return false;
    if (!patience.keep_waiting(call, late, Phase::kHeader)) return false;
  }
}

/// Returns whether the call may go on; the whole block gets the same answer, and may then read
/// every letter. Exactly one block of the rank `speaks`. Its letters cover all that it wrote
/// before, its `counts` included, and, being in stream order, say that the rank's tensors, its
/// window and its links are ready for peers.
template <Block B>
SHUTTLE_HD bool agree(const B& block, const Call& call, Header header, const Outline& outline,
                      bool speaks, int counts = 0) {
  const Context& context = call.context();
  header[Term::kSequence] = static_cast<std::int64_t>(call.sequence());
  header[Term::kOperation] = static_cast<std::int64_t>(call.operation());
  if (!block.all(!call.failed())) return false;

  if (speaks && context.spans_nodes()) {
    detail::post_in_docks(block, call, header, counts);
  } else if (speaks) {
    detail::post_in_node(block, call, header);
  }

  if (speaks && leads(backwards(block))) call.note_in_journal(outline);

  bool arrived = await_headers(block, call, speaks);
  bool accepted = true;
  for (const int peer : share(block, arrived ? context.ranks : 0)) {
    accepted = accepted && detail::acceptable(call.letter(peer).header, header);
  }
  // A rank that comes after its peers gave up finds all their letters. It must not write to them.
  if (leads(block) && call.alarmed()) arrived = false;
  if (!block.all(arrived)) return false;
  if (block.all(accepted)) return true;
  if (leads(block)) call.raise(diagnose(call));
  return false;
}

}  // namespace shuttle::protocol
