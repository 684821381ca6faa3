// Finds out who is at fault when the stages wait long. It asks each awaited rank's host, which
// answers with what it has itself found out, so the name of the culprit travels up a chain of ranks
// that wait for each other. So does the progress of a rank that is slow but still moves rows.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <vector>

#include "common/running_clock.hpp"
#include "protocol/state/context.hpp"
#include "runtime/health/heartbeat.hpp"

namespace shuttle::runtime {

class BlameTracker {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kTick{40};

  struct Wait {
    int peer;
    protocol::WaitReport wait_report;
    Clock::time_point since;
    protocol::Blame blame;
  };

  BlameTracker(const protocol::GroupContext& context, Heartbeat& heartbeat);

  /// Asks and answers for one tick, and then writes the blames that the stages read.
  void tick();
  /// From now on the rank answers that it has ended, or that it has closed and so will make no call
  /// but a graph's. Any thread may call these.
  void report_ended() { ended_ = true; }
  void note_closing() { closed_ = true; }
  [[nodiscard]] const std::vector<Wait>& waits() const { return waits_; }
  /// As of the last tick, without the time in which the process was stopped.
  [[nodiscard]] std::chrono::nanoseconds running() const { return running_; }

 private:
  /// A rank has been seen to move rows, for the `count`-th time.
  struct Advance {
    std::uint16_t rank = 0;
    std::uint16_t count = 0;

    bool operator==(const Advance&) const = default;
  };
  /// What a rank answers.
  struct RankStatus {
    Advance advance{};           // The last that it knows of: its own, or of a rank that it awaits.
    std::uint16_t position = 0;  // Of its wait if `waiting`, and else of its last progress.
    std::uint8_t closed = 0;
    protocol::Phase phase{};
    protocol::Blame suspect{};  // Its hops are 0 if the rank waits for nobody.

    [[nodiscard]] bool waiting() const { return suspect.hops > 0; }
  };
  struct Peer {
    // Of this rank's wait for it.
    std::uint64_t word = 0;
    Clock::time_point renewed;
    std::optional<Clock::time_point> since;
    bool held_up = false;
    std::optional<std::chrono::nanoseconds> stalled_since;  // On the running clock.
    std::uint16_t advances = 0;  // The count of its last Advance, from whichever rank.

    // Of the questions to it.
    bool wanted = false;
    std::uint16_t ending = 0;  // Ends are numbered from 1, as this host learns of them.
    int unanswered = 0;
    Clock::time_point first_unanswered;
    std::optional<RankStatus> rank_status;
    std::optional<Clock::time_point> idle_since;
  };

  void find_waits();
  void ask();
  void hear(const Heartbeat::Reply& reply);
  void hear_of_progress(Peer& peer, const RankStatus& rank_status);
  void assign_blame();
  void find_own_progress();
  /// The local peer on which the awaited peer's data must land, if that is not this rank.
  [[nodiscard]] std::optional<int> first_hop_of(const Wait& wait) const;
  [[nodiscard]] protocol::PeerState peer_state_of(int peer) const;
  [[nodiscard]] bool unreachable(int peer) const;
  [[nodiscard]] protocol::Blame trace(const Wait& wait) const;

  const protocol::GroupContext& context_;
  Heartbeat& heartbeat_;
  std::vector<Peer> peers_;
  std::vector<Wait> waits_;
  RankStatus own_;
  Advance advance_;
  std::uint64_t progress_ = 0;  // As last seen in the HostStatus.
  std::atomic<bool> ended_ = false;
  std::atomic<bool> closed_ = false;
  int next_to_ask_ = 0;
  std::uint16_t endings_ = 0;
  Clock::time_point now_;
  transport::RunningClock clock_;
  std::chrono::nanoseconds running_{};
};

}  // namespace shuttle::runtime
