#include "runtime/health/blame.hpp"

#include <algorithm>
#include <bit>

#include "protocol/sync/progress.hpp"

namespace shuttle::runtime {
namespace {

using namespace std::chrono_literals;
using protocol::Finding;
using protocol::Lateness;
using protocol::Phase;
using protocol::Verdict;

constexpr auto kWaitOver = 150ms;  // The stages renew their report at least every 80 ms.
constexpr auto kSilence = 300ms;
constexpr auto kIdleness = 160ms;       // A rank reports its own wait only once that is long.
constexpr auto kLongestUnseen = 250ms;  // How old a wait can be when this thread first sees it.
constexpr auto kLastReplays = 1s;       // For those that a rank had queued when it closed.
constexpr int kLeastQuestions = 4;
constexpr int kMostQuestionsPerTick = 64;
constexpr int kMostHops = 8;  // Ranks that wait for each other would keep an old name going.

int gravity(const Verdict& verdict) {
  return verdict.finding == Finding::kSilent ? 2 : static_cast<int>(verdict.settled());
}

}  // namespace

Inquiry::Inquiry(const protocol::Context& context, transport::Hotline& hotline)
    : context_(context), hotline_(hotline), peers_(context.ranks) {
  context_.mailbox->running_ns.write(1);
}

void Inquiry::tick() {
  ask();
  own_.closed = closed_ ? 1 : 0;
  if (hung_up_) own_ = {.suspect = {context_.rank, Finding::kEnded}};
  const auto replies = hotline_.serve(std::bit_cast<transport::Hotline::Status>(own_), kTick);
  now_ = Clock::now();
  running_ = clock_.elapsed();
  context_.mailbox->running_ns.write(1 + running_.count());
  for (const auto& reply : replies) hear(reply);
  find_own_progress();
  find_waits();
  judge();
}

void Inquiry::find_own_progress() {
  const std::uint64_t word = context_.mailbox->progress.read();
  if (std::exchange(progress_, word) == word) return;
  Peer& self = peers_[context_.rank];
  advance_ = {static_cast<std::uint16_t>(context_.rank), ++self.advances};
  if (self.stalled_since) self.stalled_since = running_;
}

bool Inquiry::unreachable(int peer) const {
  return finding_on(peer) == Finding::kEnded || finding_on(peer) == Finding::kSilent;
}

void Inquiry::find_waits() {
  waits_.clear();
  for (int rank = 0; rank < context_.ranks; ++rank) {
    Peer& peer = peers_[rank];
    peer.wanted = false;
    const std::uint64_t word = context_.mailbox->late[rank].read();
    const auto late = std::bit_cast<Lateness>(word);
    if (late.position != std::bit_cast<Lateness>(peer.word).position) {
      peer.since.reset();
      peer.stalled_since.reset();
    }
    if (std::exchange(peer.word, word) != word) peer.renewed = now_;
    if (now_ - peer.renewed > kWaitOver) {
      if (!std::exchange(peer.since, std::nullopt)) continue;
      context_.mailbox->verdicts[rank].write(0);
      context_.mailbox->stalled_ns[rank].write(0);
      continue;
    }
    if (!peer.stalled_since) {
      peer.stalled_since =
          running_ - std::min<std::chrono::nanoseconds>(late.centiseconds * 10ms, kLongestUnseen);
    }
    context_.mailbox->stalled_ns[rank].write((running_ - *peer.stalled_since).count());
    if (!peer.since) {
      peer.since = now_ - late.centiseconds * 10ms;
      peer.held_up = false;
      peer.idle_since.reset();
    }
    waits_.push_back({rank, late, *peer.since, {}});
  }
  for (const Wait& wait : waits_) {
    peers_[wait.peer].wanted = true;
    if (const auto lander = lander_of(wait)) peers_[*lander].wanted = true;
  }
}

void Inquiry::ask() {
  if (waits_.empty()) hotline_.end_probes();
  int questions = 0;
  for (int step = 0; step < context_.ranks && questions < kMostQuestionsPerTick; ++step) {
    const int rank = std::exchange(next_to_ask_, (next_to_ask_ + 1) % context_.ranks);
    Peer& peer = peers_[rank];
    if (!peer.wanted) {
      peer.unanswered = 0;
      peer.standing.reset();
    } else if (peer.ending == 0) {
      if (peer.unanswered == 0) peer.first_unanswered = now_;
      hotline_.ask(rank, /*probe=*/peer.unanswered++ > 0);
      ++questions;
    }
  }
}

void Inquiry::hear(const transport::Hotline::Reply& reply) {
  Peer& peer = peers_[reply.peer];
  const auto note_end = [&] {
    if (peer.ending == 0) peer.ending = ++endings_;
  };
  if (!reply.status) {
    note_end();
    return;
  }
  const auto standing = std::bit_cast<Standing>(*reply.status);
  if (standing.suspect.culprit < 0 || standing.suspect.culprit >= context_.ranks) return;
  if (standing.suspect.culprit == reply.peer && standing.suspect.finding == Finding::kEnded)
    note_end();
  // Ranks that have both closed can still replay their graphs together.
  if (standing.closed != 0 && !closed_ && peer.since && now_ - *peer.since > kLastReplays)
    note_end();
  hear_of_progress(peer, standing);
  peer.unanswered = 0;
  peer.standing = standing;
  if (standing.waiting()) {
    peer.idle_since.reset();
  } else if (!peer.idle_since) {
    peer.idle_since = now_;
  }
}

/// Only a change between two answers counts, and only in a call that this rank's wait depends on.
/// A rank passes each Advance on once, so ranks that wait for each other cannot keep one going.
void Inquiry::hear_of_progress(Peer& peer, const Standing& standing) {
  const Advance advance = standing.advance;
  if (advance.rank >= context_.ranks || advance.rank == context_.rank) return;
  std::uint16_t& known = peers_[advance.rank].advances;
  if (!peer.standing) {
    known = advance.count;
    return;
  }
  const auto behind =
      static_cast<std::int16_t>(std::bit_cast<Lateness>(peer.word).position - standing.position);
  if (advance == peer.standing->advance || behind < 0) return;
  if (peer.stalled_since) peer.stalled_since = running_;
  if (static_cast<std::int16_t>(advance.count - known) <= 0) return;
  known = advance.count;
  advance_ = advance;
}

std::optional<int> Inquiry::lander_of(const Wait& wait) const {
  const bool relayed = wait.late.phase != Phase::kDelivery &&
                       (context_.rails || !protocol::is_low_latency(wait.late.operation));
  const int lander = context_.neighbour(context_.place_of(wait.peer));
  if (!relayed || lander == wait.peer || lander == context_.rank) return std::nullopt;
  return lander;
}

Finding Inquiry::finding_on(int rank) const {
  const Peer& peer = peers_[rank];
  if (!hotline_.reaches(rank)) return Finding::kLate;
  if (peer.ending != 0) return Finding::kEnded;
  if (peer.unanswered >= kLeastQuestions && now_ - peer.first_unanswered >= kSilence) {
    return Finding::kSilent;
  }
  if (!peer.standing || peer.unanswered > 1) return Finding::kUnknown;
  if (peer.standing->waiting()) return Finding::kWaiting;
  const bool idle = peer.idle_since && now_ - *peer.idle_since >= kIdleness;
  return idle ? Finding::kLate : Finding::kUnknown;
}

/// A rank that waits for one that has ended says so itself, so that finding is never passed on.
Verdict Inquiry::trace(const Wait& wait) const {
  const Finding finding = finding_on(wait.peer);
  if (const auto lander = lander_of(wait); lander && unreachable(*lander)) {
    if (finding != Finding::kEnded || finding_on(*lander) == Finding::kEnded)
      return {*lander, finding_on(*lander), wait.late.phase};
  }
  const auto& standing = peers_[wait.peer].standing;
  if (finding == Finding::kWaiting && standing && standing->suspect.settled() &&
      standing->suspect.hops < kMostHops && standing->suspect.culprit != context_.rank) {
    return standing->suspect;
  }
  return {wait.peer, finding, wait.late.phase};
}

void Inquiry::judge() {
  const auto progress = std::bit_cast<protocol::ProgressReport>(progress_);
  own_ = {.advance = advance_, .position = static_cast<std::uint16_t>(progress.position)};
  for (Wait& wait : waits_) {
    wait.verdict = trace(wait);
    if (own_.waiting() && gravity(wait.verdict) <= gravity(own_.suspect)) continue;
    own_ = {advance_, wait.late.position, 0, wait.late.phase, wait.verdict};
    ++own_.suspect.hops;
  }
  for (Wait& wait : waits_) {
    Peer& peer = peers_[wait.peer];
    if (context_.masks && protocol::is_low_latency(wait.late.operation)) {
      // Each peer answers for itself alone. One that waits for this rank's call is not held up.
      const Finding finding = finding_on(wait.peer);
      if (finding == Finding::kWaiting && peer.standing) {
        const Standing& theirs = *peer.standing;
        const auto behind = static_cast<std::int16_t>(wait.late.position - theirs.position);
        peer.held_up |= behind > 0 || (behind == 0 && theirs.phase != Phase::kHeader);
      }
      const bool excused = peer.held_up && !unreachable(wait.peer);
      wait.verdict = {wait.peer, excused ? Finding::kHeldUp : finding, wait.late.phase};
    } else if (wait.verdict.finding != Finding::kEnded &&
               gravity(own_.suspect) > gravity(wait.verdict)) {
      wait.verdict = own_.suspect;  // The first wait to expire speaks for all.
    }
    wait.verdict.ending = peers_[wait.verdict.culprit].ending;
    context_.mailbox->verdicts[wait.peer].write(std::bit_cast<std::uint64_t>(wait.verdict));
  }
}

}  // namespace shuttle::runtime
