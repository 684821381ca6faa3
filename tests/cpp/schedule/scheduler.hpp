// Decides, from a seed alone, who takes each step. Time is virtual, and passes only when nobody can
// take one. So however unfair a schedule is, only a stopped rank can make a deadline pass.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "support/random.hpp"

namespace shuttle::test::schedule {

/// Anything that takes steps: a block, its copies, a proxy or a wire.
class Actor {
 public:
  explicit Actor(int of_rank) : rank(of_rank) {}
  Actor(const Actor&) = delete;
  Actor& operator=(const Actor&) = delete;
  virtual ~Actor() = default;

  /// Takes one step or several.
  virtual void act() = 0;

  int rank;
  int peer = -1;  // Only for the network: the rank that it also needs.
  bool ready = false;
  bool carries = false;  // Whether it moves bytes for others.
  bool asleep = false;   // In a wait, which the clock or a polled word ends.
  int priority = 0;

  // The words that it has polled, as a Bloom filter, and whether one has changed since.
  std::uint64_t polled = 0;
  bool polled_word_changed = false;
};

struct Stop {
  /// What stalls with it, of the writes to and from it.
  enum class Writes : std::uint8_t { kNone, kSome, kAll };

  int rank = -1;          // None.
  std::int64_t step = 0;  // Among its own.
  Writes writes = Writes::kNone;
  /// It wakes `wake_steps` after the clock has reached this, or else when the others have ended.
  std::uint64_t wake_ns = UINT64_MAX;
  int wake_steps = 0;
};

class Scheduler {
 public:
  Scheduler(std::uint64_t seed, int ranks, const Stop& stop);

  void add(Actor& actor);
  void remove(Actor& actor);
  /// Until `ended()`, and nothing is left to do. A hang fails the schedule. A stopped rank wakes at
  /// the latest when nothing is left to do and `only_awaits(rank)`.
  void run(const std::function<bool()>& ended, const std::function<bool(int)>& only_awaits);

  /// Counts a step of the running actor, and returns whether its time slice is over.
  [[nodiscard]] bool step();
  void note_load(const void* word) { running_->polled |= bit_of(word); }
  /// Wakes those that have polled the word, or, without one, all.
  void note_change(const void* word);
  /// Makes the clock slow again.
  void note_progress() { tick_ns_ = 0; }
  /// The next choice is of any actor, whatever the strategy.
  void be_fair_once() { fair_ = true; }
  /// For a part of the network.
  [[nodiscard]] Stop::Writes stalled_writes(const Actor& actor) const {
    return actor.rank == stopped_ || actor.peer == stopped_ ? stop_.writes : Stop::Writes::kNone;
  }

  [[nodiscard]] Random& random() { return random_; }
  [[nodiscard]] std::uint64_t now_ns() const { return now_ns_; }
  [[nodiscard]] std::int64_t steps_of(int rank) const { return steps_of_[rank]; }
  [[nodiscard]] bool has_woken_a_rank() const { return woken_; }
  [[nodiscard]] bool has_stopped_a_rank() const { return stopped_ >= 0 || woken_; }

 private:
  enum class Strategy : std::uint8_t {
    kUniform,
    kPriorities,   // The highest runs, and now and then draws a new one.
    kSlowRank,     // One rank runs only when no other can.
    kSlowCarriers  // The same for copies and the network.
  };

  static std::uint64_t bit_of(const void* word);
  [[nodiscard]] bool may_run(const Actor& actor) const;
  [[nodiscard]] int effective_priority(const Actor& actor) const;
  Actor* choose();
  void pass_time();
  void wake();

  Random random_;
  Strategy strategy_;
  int longest_slice_;  // In steps.
  int slow_rank_;
  std::vector<Actor*> actors_;
  std::vector<Actor*> candidates_;
  Actor* running_ = nullptr;
  int slice_ = 0;           // The steps that it has left.
  bool preempted_ = false;  // Whether it has woken an actor of a higher priority.

  bool fair_ = false;

  std::uint64_t now_ns_ = 0;
  std::uint64_t tick_ns_ = 0;
  std::int64_t steps_ = 0;
  std::vector<std::int64_t> steps_of_;

  Stop stop_;
  int stopped_ = -1;  // The rank.
  bool woken_ = false;
};

}  // namespace shuttle::test::schedule
