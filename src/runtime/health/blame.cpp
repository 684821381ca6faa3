// Reads the stages' wait reports, asks the awaited ranks' hosts, and writes each wait's blame.
#include "runtime/health/blame.hpp"

#include <algorithm>
#include <bit>

#include "protocol/sync/progress.hpp"

namespace shuttle::runtime {
namespace {

using namespace std::chrono_literals;
using protocol::Blame;
using protocol::PeerState;
using protocol::Phase;
using protocol::WaitReport;

constexpr auto kWaitOver = 150ms;  // The stages renew their report at least every 80 ms.
constexpr auto kSilence = 300ms;
constexpr auto kIdleness = 160ms;       // A rank reports its own wait only once that is long.
constexpr auto kLongestUnseen = 250ms;  // How old a wait can be when this thread first sees it.
constexpr auto kLastReplays = 1s;       // For those that a rank had queued when it closed.
constexpr int kMinQuestions = 4;
constexpr int kMaxQuestionsPerTick = 64;
// Without a limit, ranks that wait for each other would pass an old blame round for ever.
constexpr int kMaxHops = 8;

int severity(const Blame& blame) {
  return blame.peer_state == PeerState::kSilent ? 2 : static_cast<int>(blame.settled());
}

}  // namespace

BlameTracker::BlameTracker(const protocol::GroupContext& context, Heartbeat& heartbeat)
    : context_(context), heartbeat_(heartbeat), peers_(context.ranks) {
  context_.host_status->running_ns.write(1);
}

void BlameTracker::tick() {
  ask();
  own_.closed = closed_ ? 1 : 0;
  if (ended_) own_ = {.suspect = {context_.rank, PeerState::kEnded}};
  const auto replies = heartbeat_.serve(std::bit_cast<Heartbeat::Status>(own_), kTick);
  now_ = Clock::now();
  running_ = clock_.elapsed();
  context_.host_status->running_ns.write(1 + running_.count());
  for (const auto& reply : replies) hear(reply);
  find_own_progress();
  find_waits();
  assign_blame();
}

void BlameTracker::find_own_progress() {
  const std::uint64_t word = context_.host_status->progress.read();
  if (std::exchange(progress_, word) == word) return;
  Peer& self = peers_[context_.rank];
  advance_ = {static_cast<std::uint16_t>(context_.rank), ++self.advances};
  if (self.stalled_since) self.stalled_since = running_;
}

bool BlameTracker::unreachable(int peer) const {
  return peer_state_of(peer) == PeerState::kEnded || peer_state_of(peer) == PeerState::kSilent;
}

void BlameTracker::find_waits() {
  waits_.clear();
  for (int rank = 0; rank < context_.ranks; ++rank) {
    Peer& peer = peers_[rank];
    peer.wanted = false;
    const std::uint64_t word = context_.host_status->wait_reports[rank].read();
    const auto wait_report = std::bit_cast<WaitReport>(word);
    if (wait_report.position != std::bit_cast<WaitReport>(peer.word).position) {
      peer.since.reset();
      peer.stalled_since.reset();
    }
    if (std::exchange(peer.word, word) != word) peer.renewed = now_;
    if (now_ - peer.renewed > kWaitOver) {
      if (!std::exchange(peer.since, std::nullopt)) continue;
      context_.host_status->blames[rank].write(0);
      context_.host_status->stalled_ns[rank].write(0);
      continue;
    }
    if (!peer.stalled_since) {
      peer.stalled_since = running_ - std::min<std::chrono::nanoseconds>(
                                          wait_report.centiseconds * 10ms, kLongestUnseen);
    }
    context_.host_status->stalled_ns[rank].write((running_ - *peer.stalled_since).count());
    if (!peer.since) {
      peer.since = now_ - wait_report.centiseconds * 10ms;
      peer.held_up = false;
      peer.idle_since.reset();
    }
    waits_.push_back({rank, wait_report, *peer.since, {}});
  }
  for (const Wait& wait : waits_) {
    peers_[wait.peer].wanted = true;
    if (const auto first_hop = first_hop_of(wait)) peers_[*first_hop].wanted = true;
  }
}

void BlameTracker::ask() {
  if (waits_.empty()) heartbeat_.end_probes();
  int questions = 0;
  for (int step = 0; step < context_.ranks && questions < kMaxQuestionsPerTick; ++step) {
    const int rank = std::exchange(next_to_ask_, (next_to_ask_ + 1) % context_.ranks);
    Peer& peer = peers_[rank];
    if (!peer.wanted) {
      peer.unanswered = 0;
      peer.rank_status.reset();
    } else if (peer.ending == 0) {
      if (peer.unanswered == 0) peer.first_unanswered = now_;
      heartbeat_.ask(rank, /*probe=*/peer.unanswered++ > 0);
      ++questions;
    }
  }
}

void BlameTracker::hear(const Heartbeat::Reply& reply) {
  Peer& peer = peers_[reply.peer];
  const auto note_end = [&] {
    if (peer.ending == 0) peer.ending = ++endings_;
  };
  if (!reply.status) {
    note_end();
    return;
  }
  const auto rank_status = std::bit_cast<RankStatus>(*reply.status);
  if (rank_status.suspect.culprit < 0 || rank_status.suspect.culprit >= context_.ranks) return;
  if (rank_status.suspect.culprit == reply.peer &&
      rank_status.suspect.peer_state == PeerState::kEnded)
    note_end();
  // Ranks that have both closed can still replay their graphs together.
  if (rank_status.closed != 0 && !closed_ && peer.since && now_ - *peer.since > kLastReplays)
    note_end();
  hear_of_progress(peer, rank_status);
  peer.unanswered = 0;
  peer.rank_status = rank_status;
  if (rank_status.waiting()) {
    peer.idle_since.reset();
  } else if (!peer.idle_since) {
    peer.idle_since = now_;
  }
}

/// Restarts the wait's deadline if the peer reports progress. Only a change between two answers
/// counts, and only in a call that this rank's wait depends on. A rank passes each Advance on once,
/// so ranks that wait for each other cannot keep one circulating.
void BlameTracker::hear_of_progress(Peer& peer, const RankStatus& rank_status) {
  const Advance advance = rank_status.advance;
  if (advance.rank >= context_.ranks || advance.rank == context_.rank) return;
  std::uint16_t& known = peers_[advance.rank].advances;
  if (!peer.rank_status) {
    known = advance.count;
    return;
  }
  const auto behind = static_cast<std::int16_t>(std::bit_cast<WaitReport>(peer.word).position -
                                                rank_status.position);
  if (advance == peer.rank_status->advance || behind < 0) return;
  if (peer.stalled_since) peer.stalled_since = running_;
  if (static_cast<std::int16_t>(advance.count - known) <= 0) return;
  known = advance.count;
  advance_ = advance;
}

std::optional<int> BlameTracker::first_hop_of(const Wait& wait) const {
  const bool relayed = wait.wait_report.phase != Phase::kDelivery &&
                       (context_.rails || !protocol::is_low_latency(wait.wait_report.operation));
  const int first_hop = context_.local_peer(context_.local_rank_of(wait.peer));
  if (!relayed || first_hop == wait.peer || first_hop == context_.rank) return std::nullopt;
  return first_hop;
}

PeerState BlameTracker::peer_state_of(int rank) const {
  const Peer& peer = peers_[rank];
  if (!heartbeat_.reaches(rank)) return PeerState::kLate;
  if (peer.ending != 0) return PeerState::kEnded;
  if (peer.unanswered >= kMinQuestions && now_ - peer.first_unanswered >= kSilence) {
    return PeerState::kSilent;
  }
  if (!peer.rank_status || peer.unanswered > 1) return PeerState::kUnknown;
  if (peer.rank_status->waiting()) return PeerState::kWaiting;
  const bool idle = peer.idle_since && now_ - *peer.idle_since >= kIdleness;
  return idle ? PeerState::kLate : PeerState::kUnknown;
}

/// Follows a wait to its culprit: the awaited peer, its first hop, or the rank that the peer
/// blames. A rank that waits for one that has ended fails by itself, so that state is never passed
/// on.
Blame BlameTracker::trace(const Wait& wait) const {
  const PeerState peer_state = peer_state_of(wait.peer);
  if (const auto first_hop = first_hop_of(wait); first_hop && unreachable(*first_hop)) {
    if (peer_state != PeerState::kEnded || peer_state_of(*first_hop) == PeerState::kEnded)
      return {*first_hop, peer_state_of(*first_hop), wait.wait_report.phase};
  }
  const auto& rank_status = peers_[wait.peer].rank_status;
  if (peer_state == PeerState::kWaiting && rank_status && rank_status->suspect.settled() &&
      rank_status->suspect.hops < kMaxHops && rank_status->suspect.culprit != context_.rank) {
    return rank_status->suspect;
  }
  return {wait.peer, peer_state, wait.wait_report.phase};
}

void BlameTracker::assign_blame() {
  const auto progress = std::bit_cast<protocol::ProgressReport>(progress_);
  own_ = {.advance = advance_, .position = static_cast<std::uint16_t>(progress.position)};
  for (Wait& wait : waits_) {
    wait.blame = trace(wait);
    if (own_.waiting() && severity(wait.blame) <= severity(own_.suspect)) continue;
    own_ = {advance_, wait.wait_report.position, 0, wait.wait_report.phase, wait.blame};
    ++own_.suspect.hops;
  }
  for (Wait& wait : waits_) {
    Peer& peer = peers_[wait.peer];
    if (context_.masks && protocol::is_low_latency(wait.wait_report.operation)) {
      // With masks no blame is passed on: each peer is judged alone. A peer that waits in an
      // earlier call, or past the headers of this one, is held up by another rank. One that waits
      // for this call's headers is not.
      const PeerState peer_state = peer_state_of(wait.peer);
      if (peer_state == PeerState::kWaiting && peer.rank_status) {
        const RankStatus& theirs = *peer.rank_status;
        const auto behind = static_cast<std::int16_t>(wait.wait_report.position - theirs.position);
        peer.held_up |= behind > 0 || (behind == 0 && theirs.phase != Phase::kHeader);
      }
      const bool held_up = peer.held_up && !unreachable(wait.peer);
      wait.blame = {wait.peer, held_up ? PeerState::kHeldUp : peer_state, wait.wait_report.phase};
    } else if (wait.blame.peer_state != PeerState::kEnded &&
               severity(own_.suspect) > severity(wait.blame)) {
      wait.blame = own_.suspect;  // Whichever wait expires first then names the worst culprit.
    }
    wait.blame.ending = peers_[wait.blame.culprit].ending;
    context_.host_status->blames[wait.peer].write(std::bit_cast<std::uint64_t>(wait.blame));
  }
}

}  // namespace shuttle::runtime
