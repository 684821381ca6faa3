// The scheduler's strategies, its virtual clock, and the stopping and waking of a rank.
#include "schedule/scheduler.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "schedule/failure.hpp"

namespace shuttle::test::schedule {
namespace {

constexpr int kPriorities = 1 << 20;
constexpr std::uint64_t kShortestTickNanos = 100'000;
constexpr std::uint64_t kLongestTickNanos = 200'000'000;
constexpr std::uint64_t kMaxNanos = 60'000'000'000;
constexpr std::int64_t kMaxSteps = 20'000'000;

}  // namespace

Scheduler::Scheduler(std::uint64_t seed, int ranks, const Stop& stop)
    : random_(seed),
      strategy_(random_.pick({Strategy::kUniform, Strategy::kPriorities, Strategy::kPriorities,
                              Strategy::kSlowRank, Strategy::kSlowCarriers})),
      longest_slice_(strategy_ == Strategy::kPriorities ? random_.pick({16, 64, 256, 1024})
                                                        : random_.pick({4, 16, 64})),
      slow_rank_(random_.between(0, ranks - 1)),
      steps_of_(ranks),
      stop_(stop) {}

void Scheduler::add(Actor& actor) {
  actor.priority = random_.between(0, kPriorities);
  actors_.push_back(&actor);
}

void Scheduler::remove(Actor& actor) { std::erase(actors_, &actor); }

void Scheduler::run(const std::function<bool()>& ended,
                    const std::function<bool(int)>& only_awaits) {
  while (true) {
    running_ = choose();
    if (running_ != nullptr) {
      if (slice_ <= 0) slice_ = random_.between(1, longest_slice_);
      preempted_ = false;
      running_->act();
    } else if (stopped_ >= 0 && (now_ns_ >= stop_.wake_ns || only_awaits(stopped_))) {
      wake();
    } else if (ended()) {
      return;
    } else {
      pass_time();
    }
  }
}

bool Scheduler::step() {
  if (++steps_ > kMaxSteps) fail(concat("no end after ", kMaxSteps, " steps"));
  if (stopped_ >= 0 && now_ns_ >= stop_.wake_ns && --stop_.wake_steps < 0) wake();
  const int rank = running_->rank;
  if (running_->peer < 0 && steps_of_[rank]++ == stop_.step && rank == stop_.rank) {
    stopped_ = rank;
    return true;
  }
  if (--slice_ > 0) return preempted_;
  running_->priority = random_.between(0, kPriorities);
  return true;
}

/// Only the offset in a page counts, since the rest of an address differs from run to run.
std::uint64_t Scheduler::bit_of(const void* word) {
  const std::uint64_t offset = std::bit_cast<std::uintptr_t>(word) % 4096;
  return std::uint64_t{1} << (offset * 0x9e37'79b9'7f4a'7c15 >> 58U);
}

void Scheduler::note_change(const void* word) {
  const std::uint64_t bits = word == nullptr ? UINT64_MAX : bit_of(word);
  for (Actor* actor : actors_) {
    if ((actor->polled & bits) == 0 || actor == running_) continue;
    actor->polled_word_changed = true;
    if (!actor->asleep) continue;
    actor->asleep = false;
    preempted_ |= running_ != nullptr && effective_priority(*actor) > effective_priority(*running_);
  }
}

bool Scheduler::may_run(const Actor& actor) const {
  if (!actor.ready || actor.asleep) return false;
  if (stopped_ < 0) return true;
  if (actor.peer < 0) return actor.rank != stopped_;
  return stalled_writes(actor) != Stop::Writes::kAll;
}

int Scheduler::effective_priority(const Actor& actor) const {
  if (strategy_ == Strategy::kPriorities) return actor.priority;
  if (strategy_ == Strategy::kSlowRank) return actor.rank == slow_rank_ ? 0 : 1;
  return strategy_ == Strategy::kSlowCarriers && actor.carries ? 0 : 1;
}

/// Any runnable actor of the highest effective priority.
Actor* Scheduler::choose() {
  const bool any = std::exchange(fair_, false);
  int highest = -1;
  candidates_.clear();
  for (Actor* actor : actors_) {
    if (!may_run(*actor)) continue;
    const int its = any ? 0 : effective_priority(*actor);
    if (its > highest) candidates_.clear();
    if (its >= highest) candidates_.push_back(actor);
    highest = std::max(highest, its);
  }
  return candidates_.empty() ? nullptr : candidates_[random_.bits() % candidates_.size()];
}

void Scheduler::pass_time() {
  tick_ns_ = std::clamp(8 * tick_ns_, kShortestTickNanos, kLongestTickNanos);
  now_ns_ += tick_ns_;
  if (now_ns_ > kMaxNanos) fail(concat("no end after ", kMaxNanos / 1'000'000'000, " seconds"));
  for (Actor* actor : actors_) actor->asleep = false;
}

void Scheduler::wake() {
  stopped_ = -1;
  woken_ = true;
  for (Actor* actor : actors_) actor->asleep = false;
  note_progress();
}

}  // namespace shuttle::test::schedule
