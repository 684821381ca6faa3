// How a thread waits for a peer. A short wait only polls. A long one reports to the host whom it
// awaits, and the host asks the other hosts: the awaited rank may be dead, or may itself be waiting
// for another.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "protocol/base/interrupt.hpp"
#include "protocol/base/limits.hpp"
#include "protocol/sync/call.hpp"

namespace shuttle::protocol {

/// Only a wait that is longer than this reads the host's memory, for which thousands of threads
/// would otherwise queue.
inline constexpr std::uint64_t kLongWaitNanos = 50'000'000;
/// How long past its deadline a wait for another node gives the watchdog to find the culprit.
inline constexpr std::uint64_t kRemoteGraceNanos = 550'000'000;

/// The peers that a thread awaits, each in some phase. A warp can await one in each of its roles,
/// and must report them all: if each rank reported only one, they could form a cycle that leaves
/// the culprit out.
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

/// Fails the call if this rank's caller has aborted, and returns whether it has. It reads the
/// host's memory, so only a long wait asks.
template <Variant V>
SHUTTLE_HD bool aborted_by_host(const Call<V>& call) {
  poll_interrupt();
  if (call.context().host_status->aborted.read() == 0) return false;
  call.raise({.cause = Cause::kAborted, .culprit = call.context().rank});
  return true;
}

/// The same for a peer's abort message.
///
/// Inlined, so that it adds no frame to the deepest chain of calls, which must fit CUDA's default
/// stack of 1 KiB. A larger stack would be reserved for every thread that the GPU can hold.
template <Variant V>
SHUTTLE_HD bool accept_any_abort(const Call<V>& call, bool remote_too) {
  const Context<V>& context = call.context();
  return (context.peer_signals().any_abort.reached(1) &&
          accept_local_abort(context, call.call_position())) ||
         (context.spans_nodes() && remote_too &&
          accept_remote_abort(context, call.call_position()));
}

namespace detail {

// A *full check* looks at every rank. Across nodes that reads other GPUs' or the host's memory,
// which is slow. It must be rare, or the awaited signal would mostly arrive in the middle of one.
inline constexpr std::uint64_t kFullCheckNanosPerRank = 50'000;
inline constexpr std::uint64_t kHostCheckNanos = 8'000'000;

/// What a long wait keeps from one check to the next.
struct alignas(4) SlowWaitState {
  static constexpr int kOver = -1;

  std::uint16_t interval = 0;  // The interval in which it last made a HostCheck.
  std::int16_t endings = 0;    // How many ranks the host had reported as ended by then, or `kOver`.
};

/// Reports a long wait to the host, reads the host's answer, and decides whether to wait on.
template <Variant V>
class HostCheck {
 public:
  SHUTTLE_HD HostCheck(const Call<V>& call, std::uint64_t waited)
      : call_(call), context_(call.context()), waited_(waited) {}

  /// Returns what `SlowWaitState::endings` becomes.
  [[nodiscard]] SHUTTLE_HD int run(Awaited awaited, int endings) const {
    if (aborted_by_host(call_)) return SlowWaitState::kOver;
    publish_flight_recorder(context_, call_.position());
    Wait ended_wait;
    Wait expired;
    for (; awaited.any(); awaited.drop()) {
      const Wait wait{awaited.peer(), awaited.phase()};
      report(wait, ended_wait);
      if ((expired.peer < 0 || expired.peer == context_.rank) && overdue(wait.peer)) expired = wait;
    }
    // A rank that shut down normally had done all that it ever would before the host saw it end. So
    // the wait is hopeless only if a poll has failed since the host reported that end. That is so
    // for every end up to one that an earlier check saw. The count only rises, whichever peer each
    // check is about.
    if (ended_wait.peer >= 0 && ended_wait.ending > endings) return ended_wait.ending;
    const Wait lost = ended_wait.peer >= 0 ? ended_wait : expired;
    return lost.peer < 0 || give_up(lost) ? endings : SlowWaitState::kOver;
  }

 private:
  struct Wait {
    int peer = -1;  // Across nodes it can be this rank, as the relay of another.
    Phase phase{};
    std::uint16_t ending = 0;
  };

  [[nodiscard]] SHUTTLE_HD Blame blame_for(int peer) const {
    return std::bit_cast<Blame>(context_.host_status->blames[peer].read());
  }

  /// Reports the wait, and leaves in `ended_wait` the wait for the peer that ended first. A wait
  /// for a header is reported for every rank whose header is missing, so that a rank which is only
  /// late hides none that is dead.
  SHUTTLE_HD void report(Wait wait, Wait& ended_wait) const {
    const WaitReport wait_report{static_cast<std::uint32_t>(waited_ / 10'000'000),
                                 static_cast<std::uint16_t>(call_.position()), call_.operation(),
                                 wait.phase};
    const bool all = wait.phase == Phase::kHeader;
    for (int other = all ? 0 : wait.peer; other < (all ? context_.ranks : wait.peer + 1); ++other) {
      if (call_.ignores(other) || (all && call_.opened(other))) continue;
      context_.host_status->wait_reports[other].write(std::bit_cast<std::uint64_t>(wait_report));
      const Blame blame = blame_for(other);
      if (blame.peer_state == PeerState::kEnded &&
          (ended_wait.peer < 0 || blame.ending < ended_wait.ending))
        ended_wait = {other, wait.phase, blame.ending};
    }
  }

  /// Past the deadline the host gets a little longer to find the culprit. If it finds none, the
  /// network is losing puts, and so the ranks that wait for another node time out first.
  [[nodiscard]] SHUTTLE_HD bool overdue(int peer) const {
    const std::uint64_t grace = context_.same_node(peer) ? 750'000'000 : kRemoteGraceNanos;
    if (waited_ < context_.timeout_ns) return false;
    const std::uint64_t stalled = stalled_ns(peer);
    const Blame blame = blame_for(peer);
    const bool held_up = call_.tolerates_loss() && blame.peer_state == PeerState::kHeldUp;
    return stalled >= (blame.settled() ? context_.timeout_ns
                                       : (held_up ? 2 : 1) * context_.timeout_ns + grace);
  }

  /// The part of the wait that counts. Only the host can tell when its process was stopped, and
  /// whether the peer makes progress.
  [[nodiscard]] SHUTTLE_HD std::uint64_t stalled_ns(int peer) const {
    HostStatus& host_status = *context_.host_status;
    if (host_status.running_ns.read() == 0 || waited_ > context_.timeout_ns + kLongestStopNanos)
      return waited_;
    return min(waited_, host_status.stalled_ns[peer].read());
  }

  /// Returns whether the call goes on.
  [[nodiscard]] SHUTTLE_HD bool give_up(Wait wait) const {
    const int peer = wait.peer;
    Blame blame = blame_for(peer);
    const bool ended = blame.peer_state == PeerState::kEnded;
    // A rank that ended because of another's fault passed that abort on first, so look for it.
    if (accept_any_abort(call_, /*remote_too=*/true)) return false;
    if (call_.tolerates_loss()) {
      lose(context_, peer, ended ? Mask::kEnded : Mask::kTimedOut);
      return true;
    }
    if (blame.culprit == peer || (!ended && !blame.settled())) {
      blame = {peer, blame.peer_state, wait.phase};
    }
    call_.raise({.cause = ended ? Cause::kEnded : Cause::kTimeout,
                 .phase = blame.phase,
                 .peer_state = blame.peer_state,
                 .culprit = blame.culprit,
                 .other_rank = peer == context_.rank ? blame.culprit : peer,
                 .value = static_cast<std::int64_t>(context_.timeout_ns)});
    return false;
  }

  const Call<V>& call_;
  const Context<V>& context_;
  std::uint64_t waited_;
};

// It takes the call by value: an address would force every kernel to keep it in memory.
template <Variant V>
SHUTTLE_COLD SlowWaitState slow_path(Call<V> call, Awaited awaited, std::uint64_t waited,
                                     bool full_check, SlowWaitState slow_state) {
  const Context<V>& context = call.context();
  if (call.failed() || accept_any_abort(call, full_check)) return {0, SlowWaitState::kOver};
  if (waited < min(kLongWaitNanos, context.timeout_ns)) return {};
  const auto interval = static_cast<std::uint16_t>(
      1 + waited / (kHostCheckNanos + kFullCheckNanosPerRank * context.ranks));
  if (interval == slow_state.interval) return slow_state;
  return {interval,
          static_cast<std::int16_t>(HostCheck(call, waited).run(awaited, slow_state.endings))};
}

}  // namespace detail

/// The deadline of one thread's wait for a peer.
class SpinWait {
 public:
  /// Call after each failed poll. False means that the call has failed and the wait must end. A
  /// call that tolerates loss masks the peer instead, which the caller must look for as it polls.
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD bool keep_waiting(const Call<V>& call, int peer, Phase phase) {
    Awaited awaited;
    awaited.add(peer, phase);
    return keep_waiting(call, awaited);
  }
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD bool keep_waiting(const Call<V>& call, Awaited awaited) {
    back_off(++polls_);
    if (polls_ % kPollsPerCheck != 0) return true;
    const std::uint64_t now = now_ns();
    if (polls_ == kPollsPerCheck) start_ = last_full_check_ = now;
    polls_ = min(polls_, kMaxPolls);
#ifndef __CUDA_ARCH__
    // Where threads outnumber cores, the yields before the first sleep would last for seconds. Each
    // would put this thread behind all the others, also when the host has an answer for it.
    if (now > start_ + kMaxYieldingNanos) polls_ = std::max(polls_, kPollsBeforeSleep);
#endif
    const Context<V>& context = call.context();
    full_check_ = context.spans_nodes() &&
                  now > last_full_check_ + detail::kFullCheckNanosPerRank * context.ranks;
    if (full_check_) last_full_check_ = now;
    slow_state_ =
        detail::slow_path(call, awaited, now > start_ ? now - start_ : 0, full_check_, slow_state_);
    return slow_state_.endings != detail::SlowWaitState::kOver;
  }

  /// Whether it is time for a full check, to which a caller may add checks of its own.
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD bool full_check_due(const Call<V>& call) const {
    return (polls_ + 1) % kPollsPerCheck == 0 && (full_check_ || !call.context().spans_nodes());
  }
  [[nodiscard]] SHUTTLE_HD std::uint32_t polls() const { return polls_; }

  /// There was progress, so the next wait gets the whole timeout.
  SHUTTLE_HD void renew() { polls_ = 0; }

 private:
#ifdef __CUDA_ARCH__
  static constexpr std::uint32_t kPollsPerCheck = 64;
#else
  static constexpr std::uint32_t kPollsPerCheck = kHostPollsPerCheck;
  static constexpr std::uint64_t kMaxYieldingNanos = 5'000'000;
#endif
  static constexpr std::uint32_t kMaxPolls = 1U << 30U;  // So that the count never wraps.

  std::uint32_t polls_ = 0;
  detail::SlowWaitState slow_state_;
  std::uint64_t start_ = 0;
  std::uint64_t last_full_check_ = 0;
  bool full_check_ = false;
};

/// For one thread. Waits until the rank's puts so far have landed, except those to masked peers.
/// False if the call has failed.
template <Variant V>
[[nodiscard]] SHUTTLE_HD bool await_delivery(const Call<V>& call) {
  SpinWait spin_wait;
  LocalDeadline deadline;
  int awaited = -1;
  return flush(call.context(), [&](int peer) {
    if (peer != awaited) spin_wait.renew();
    awaited = peer;
    // Masking ends the wait for a peer only once the proxy abandons its puts, which a stuck proxy
    // never does.
    if (call.ignores(peer) && deadline.passed(call.context())) {
      call.blame_itself(Phase::kProxy);
      return false;
    }
    return spin_wait.keep_waiting(call, peer, Phase::kDelivery);
  });
}

}  // namespace shuttle::protocol
