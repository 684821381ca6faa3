// Finds out who is at fault when the stages wait long. It asks each awaited rank's host, which
// answers with what it has itself found out, so the name of the culprit travels up a chain of ranks
// that wait for each other.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <vector>

#include "protocol/context.hpp"
#include "transport/hotline.hpp"

namespace shuttle::runtime {

class Inquiry {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kTick{40};

  struct Wait {
    int peer;
    protocol::Lateness late;
    Clock::time_point since;
    protocol::Verdict verdict;
  };

  Inquiry(const protocol::Context& context, transport::Hotline& hotline);

  /// Asks and answers for one tick, and then gives the stages its verdicts.
  void tick();
  /// From now on the rank answers that it has ended. Any thread may call it.
  void hang_up() { hung_up_ = true; }
  [[nodiscard]] const std::vector<Wait>& waits() const { return waits_; }

 private:
  /// What a rank answers.
  struct Standing {
    protocol::Lateness late{};  // Its wait, if `waiting`.
    protocol::Verdict suspect;  // Its hops are 0 if the rank waits for nobody.

    [[nodiscard]] bool waiting() const { return suspect.hops > 0; }
  };
  struct Peer {
    // Of this rank's wait for it.
    std::uint64_t word = 0;
    Clock::time_point renewed;
    std::optional<Clock::time_point> since;
    bool held_up = false;

    // Of the questions to it.
    bool wanted = false;
    std::uint16_t ending = 0;  // Ends are numbered from 1, as this host learns of them.
    int unanswered = 0;
    Clock::time_point first_unanswered;
    std::optional<Standing> standing;
    std::optional<Clock::time_point> idle_since;
  };

  void find_waits();
  void ask();
  void hear(const transport::Hotline::Reply& reply);
  void judge();
  /// The neighbour that what the awaited peer sends must land on, if that is not this rank.
  [[nodiscard]] std::optional<int> lander_of(const Wait& wait) const;
  [[nodiscard]] protocol::Finding finding_on(int peer) const;
  [[nodiscard]] bool unreachable(int peer) const;
  [[nodiscard]] protocol::Verdict trace(const Wait& wait) const;

  const protocol::Context& context_;
  transport::Hotline& hotline_;
  std::vector<Peer> peers_;
  std::vector<Wait> waits_;
  Standing own_;
  std::atomic<bool> hung_up_ = false;
  int next_to_ask_ = 0;
  std::uint16_t endings_ = 0;
  Clock::time_point now_;
};

}  // namespace shuttle::runtime
