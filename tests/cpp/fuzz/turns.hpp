// Threads that run one at a time, each until it backs off. So a run repeats exactly, and a message
// can be damaged between its writer's turn and its reader's.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shuttle::test::fuzz {

class Turns {
 public:
  /// `between_rounds` runs whenever all have had a turn.
  Turns(int count, std::function<void()> between_rounds)
      : participants_(count), between_rounds_(std::move(between_rounds)), left_(count) {}

  /// Returns when `body(index)` has ended on every thread.
  void run(const std::function<void(int)>& body) {
    std::vector<std::jthread> threads(participants_.size());
    for (int index = 0; index < std::ssize(participants_); ++index) {
      threads[index] = std::jthread([&, index] {
        await(index);
        body(index);
        participants_[index].ended = true;
        if (--left_ > 0) hand_on();
      });
    }
  }

  /// Lets all the others have a turn.
  void pass() {
    const int index = turn_;
    hand_on();
    await(index);
  }

 private:
  struct Participant {
    std::condition_variable called;
    bool ended = false;
  };

  void await(int index) {
    std::unique_lock lock(mutex_);
    participants_[index].called.wait(lock, [&] { return turn_ == index; });
  }

  void hand_on() {
    const std::scoped_lock lock(mutex_);
    do {
      turn_ = (turn_ + 1) % static_cast<int>(participants_.size());
      if (turn_ == 0) between_rounds_();
    } while (participants_[turn_].ended);
    participants_[turn_].called.notify_one();
  }

  std::mutex mutex_;
  std::vector<Participant> participants_;
  std::function<void()> between_rounds_;
  int left_;
  int turn_ = 0;
};

}  // namespace shuttle::test::fuzz
