// How a thread waits for a peer. A short wait only polls. A long one tells the host whom it awaits,
// and the host asks around: the awaited rank may be dead, or may itself be waiting for another.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "protocol/base/interrupt.hpp"
#include "protocol/base/limits.hpp"
#include "protocol/sync/call.hpp"

namespace shuttle::protocol {

/// From then on a wait talks to the host, whose memory thousands of threads would queue for.
inline constexpr std::uint64_t kLongWaitNanos = 50'000'000;

/// The peers that a thread awaits, each in some phase. A warp can await one in each of its roles,
/// and must name them all: ranks that each named only another might never name the culprit.
class Awaited {
 public:
  /// Up to four times.
  SHUTTLE_HD void add(int peer, Phase phase) {
    word_ = word_ << kEntryBits | (peer + 1U) << kPhaseBits | static_cast<unsigned>(phase);
  }

  /// Of the one that was added last.
  [[nodiscard]] SHUTTLE_HD int peer() const {
    return static_cast<int>(word_ % (1U << kEntryBits) >> kPhaseBits) - 1;
  }
  [[nodiscard]] SHUTTLE_HD Phase phase() const {
    return static_cast<Phase>(word_ % (1U << kPhaseBits));
  }
  [[nodiscard]] SHUTTLE_HD bool any() const { return word_ != 0; }
  SHUTTLE_HD void drop() { word_ >>= kEntryBits; }

 private:
  static constexpr unsigned kEntryBits = 16;
  static constexpr unsigned kPhaseBits = 4;
  static_assert(kMaxRanks < 1U << (kEntryBits - kPhaseBits));

  std::uint64_t word_ = 0;
};

namespace detail {

// Across nodes a survey reads other GPUs' or the host's memory, a microsecond for each word. It
// must be rare, or the wait would mostly end in the middle of one.
inline constexpr std::uint64_t kSurveyNanosPerRank = 50'000;
inline constexpr std::uint64_t kBeatNanos = 8'000'000;

/// What a long wait remembers.
struct alignas(4) Vigil {
  static constexpr int kOver = -1;

  std::uint16_t beat = 0;    // When it last talked to the host.
  std::int16_t endings = 0;  // Of how many ranks' ends the host had told it by then, or `kOver`.
};

/// It adds no frame to the deepest chain of calls, which must fit CUDA's default stack of 1 KiB. A
/// larger one would cost every process tens of megabytes.
SHUTTLE_HD bool adopt_alarm(const Call& call, bool distant_too) {
  const Context& context = call.context();
  return (context.inbox().any_alarm.reached(1) &&
          adopt_neighbours_alarm(context, call.standpoint())) ||
         (context.spans_nodes() && distant_too && adopt_distant_alarm(context, call.standpoint()));
}

/// One talk with the host.
class Consultation {
 public:
  SHUTTLE_HD Consultation(const Call& call, std::uint64_t waited)
      : call_(call), context_(call.context()), waited_(waited) {}

  /// Returns what `Vigil::endings` becomes.
  [[nodiscard]] SHUTTLE_HD int hold(Awaited awaited, int endings) const {
#ifndef __CUDA_ARCH__
    Interruptible::look_up();
#endif
    if (context_.mailbox->aborted.read() != 0) {
      call_.raise({.cause = Cause::kAborted, .culprit = context_.rank});
      return Vigil::kOver;
    }
    share_journal(context_, call_.position());
    Wait vain;
    Wait expired;
    for (; awaited.any(); awaited.drop()) {
      const Wait wait{awaited.peer(), awaited.phase()};
      report(wait, vain);
      if ((expired.peer < 0 || expired.peer == context_.rank) && overdue(wait.peer)) expired = wait;
    }
    // A rank that ended in order had done all that it ever would before the host saw it go. So
    // the wait is in vain only if a poll has failed since then, which is so for every end up to
    // one that an earlier talk told of. The count only rises, whichever peer each talk is about.
    if (vain.peer >= 0 && vain.ending > endings) return vain.ending;
    const Wait lost = vain.peer >= 0 ? vain : expired;
    return lost.peer < 0 || give_up(lost) ? endings : Vigil::kOver;
  }

 private:
  struct Wait {
    int peer = -1;  // Across nodes it can be this rank, as the agent of another.
    Phase phase{};
    std::uint16_t ending = 0;
  };

  [[nodiscard]] SHUTTLE_HD Verdict verdict_on(int peer) const {
    return std::bit_cast<Verdict>(context_.mailbox->verdicts[peer].read());
  }

  /// Leaves in `vain` the wait for the peer that ended first. A header is awaited from all who owe
  /// one, so that a rank which is only late hides none that is dead.
  SHUTTLE_HD void report(Wait wait, Wait& vain) const {
    const Lateness late{static_cast<std::uint32_t>(waited_ / 10'000'000),
                        static_cast<std::uint16_t>(call_.position()), call_.operation(),
                        wait.phase};
    const bool all = wait.phase == Phase::kHeader;
    for (int other = all ? 0 : wait.peer; other < (all ? context_.ranks : wait.peer + 1); ++other) {
      if (call_.ignores(other) || (all && call_.opened(other))) continue;
      context_.mailbox->late[other].write(std::bit_cast<std::uint64_t>(late));
      const Verdict verdict = verdict_on(other);
      if (verdict.finding == Finding::kEnded && (vain.peer < 0 || verdict.ending < vain.ending))
        vain = {other, wait.phase, verdict.ending};
    }
  }

  /// Past the deadline the host gets a little longer to find the culprit. If it finds none, the
  /// network is losing writes, and so those who wait for another node speak first.
  [[nodiscard]] SHUTTLE_HD bool overdue(int peer) const {
    const std::uint64_t grace = context_.is_neighbour(peer) ? 750'000'000 : 550'000'000;
    if (waited_ < context_.timeout_ns) return false;
    const std::uint64_t stalled = stalled_ns(peer);
    const Verdict verdict = verdict_on(peer);
    const bool held_up = call_.carries_on() && verdict.finding == Finding::kHeldUp;
    return stalled >= (verdict.settled() ? context_.timeout_ns
                                         : (held_up ? 2 : 1) * context_.timeout_ns + grace);
  }

  /// The part of the wait that counts. Only the host can tell when its process was stopped, and
  /// whether the peer makes progress.
  [[nodiscard]] SHUTTLE_HD std::uint64_t stalled_ns(int peer) const {
    Mailbox& mailbox = *context_.mailbox;
    if (mailbox.running_ns.read() == 0 || waited_ > context_.timeout_ns + kLongestStopNanos)
      return waited_;
    return lesser(waited_, mailbox.stalled_ns[peer].read());
  }

  /// Returns whether the call goes on.
  [[nodiscard]] SHUTTLE_HD bool give_up(Wait wait) const {
    const int peer = wait.peer;
    Verdict verdict = verdict_on(peer);
    const bool ended = verdict.finding == Finding::kEnded;
    // A rank that ended because it had heard of a fault passed that on first.
    if (adopt_alarm(call_, /*distant_too=*/true)) return false;
    if (call_.carries_on()) {
      lose(context_, peer, ended ? Mask::kEnded : Mask::kTimedOut);
      return true;
    }
    if (verdict.culprit == peer || (!ended && !verdict.settled())) {
      verdict = {peer, verdict.finding, wait.phase};
    }
    call_.raise({.cause = ended ? Cause::kEnded : Cause::kTimeout,
                 .phase = verdict.phase,
                 .finding = verdict.finding,
                 .culprit = verdict.culprit,
                 .other_rank = peer == context_.rank ? verdict.culprit : peer,
                 .value = static_cast<std::int64_t>(context_.timeout_ns)});
    return false;
  }

  const Call& call_;
  const Context& context_;
  std::uint64_t waited_;
};

// It takes the call by value: an address would force every kernel to keep it in memory.
SHUTTLE_COLD Vigil tolerate(Call call, Awaited awaited, std::uint64_t waited, bool survey,
                            Vigil vigil) {
  const Context& context = call.context();
  if (call.failed() || adopt_alarm(call, survey)) return {0, Vigil::kOver};
  if (waited < lesser(kLongWaitNanos, context.timeout_ns)) return {};
  const auto beat =
      static_cast<std::uint16_t>(1 + waited / (kBeatNanos + kSurveyNanosPerRank * context.ranks));
  if (beat == vigil.beat) return vigil;
  return {beat, static_cast<std::int16_t>(Consultation(call, waited).hold(awaited, vigil.endings))};
}

}  // namespace detail

/// The deadline of one thread's wait for a peer.
class Patience {
 public:
  /// Call after each failed poll. False means that the call has failed and the wait must end. A
  /// call that carries on masks the peer instead, which the caller must look for as it polls.
  [[nodiscard]] SHUTTLE_HD bool keep_waiting(const Call& call, int peer, Phase phase) {
    Awaited awaited;
    awaited.add(peer, phase);
    return keep_waiting(call, awaited);
  }
  [[nodiscard]] SHUTTLE_HD bool keep_waiting(const Call& call, Awaited awaited) {
    back_off(++polls_);
    if (polls_ % kPollsPerCheck != 0) return true;
    const std::uint64_t now = now_ns();
    if (polls_ == kPollsPerCheck) start_ = surveyed_ = now;
    polls_ = lesser(polls_, kMostPolls);
#ifndef __CUDA_ARCH__
    // Where threads outnumber cores, the yields before the first sleep would last for seconds, and
    // each would put this thread behind all the others, also when it has a verdict to read.
    if (now > start_ + kMostYieldingNanos) polls_ = std::max(polls_, kPollsBeforeSleep);
#endif
    const Context& context = call.context();
    surveying_ =
        context.spans_nodes() && now > surveyed_ + detail::kSurveyNanosPerRank * context.ranks;
    if (surveying_) surveyed_ = now;
    vigil_ = detail::tolerate(call, awaited, now > start_ ? now - start_ : 0, surveying_, vigil_);
    return vigil_.endings != detail::Vigil::kOver;
  }

  /// Whether it is time for checks that look at every rank, which a caller may want to add to.
  [[nodiscard]] SHUTTLE_HD bool survey_due(const Call& call) const {
    return (polls_ + 1) % kPollsPerCheck == 0 && (surveying_ || !call.context().spans_nodes());
  }
  [[nodiscard]] SHUTTLE_HD std::uint32_t polls() const { return polls_; }

  /// There was progress, so the next wait gets the whole timeout.
  SHUTTLE_HD void renew() { polls_ = 0; }

 private:
#ifdef __CUDA_ARCH__
  static constexpr std::uint32_t kPollsPerCheck = 64;
#else
  static constexpr std::uint32_t kPollsPerCheck = kHostPollsPerCheck;
  static constexpr std::uint64_t kMostYieldingNanos = 5'000'000;
#endif
  static constexpr std::uint32_t kMostPolls = 1U << 30U;  // So that the count never wraps.

  std::uint32_t polls_ = 0;
  detail::Vigil vigil_;
  std::uint64_t start_ = 0;
  std::uint64_t surveyed_ = 0;
  bool surveying_ = false;
};

/// For one thread. Waits until the rank's writes so far have landed, but for those to peers that
/// are masked; false if the call has failed.
[[nodiscard]] SHUTTLE_HD bool await_delivery(const Call& call) {
  Patience patience;
  ProxyDeadline deadline;
  int awaited = -1;
  return flush(call.context(), [&](int peer) {
    if (peer != awaited) patience.renew();
    awaited = peer;
    // Masking ends the wait for a peer only if the proxy then excuses it.
    if (call.ignores(peer) && deadline.passed(call.context())) {
      call.blame_proxy();
      return false;
    }
    return patience.keep_waiting(call, peer, Phase::kDelivery);
  });
}

}  // namespace shuttle::protocol
