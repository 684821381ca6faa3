// Starts the ranks' threads, and gives them their all-gather, barriers and memory.
#include "support/group.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <barrier>
#include <cstdlib>
#include <thread>

namespace shuttle::test {

class Meeting {
 public:
  explicit Meeting(int ranks) : barrier_(ranks), records_(ranks) {}

  [[nodiscard]] int ranks() const { return static_cast<int>(records_.size()); }
  void wait() { barrier_.arrive_and_wait(); }
  /// So that a rank which failed does not hang the others.
  void leave() { barrier_.arrive_and_drop(); }

  void gather(int rank, std::span<const std::byte> mine, std::span<std::byte> all) {
    records_[rank].assign(mine.begin(), mine.end());
    wait();
    auto next = all.begin();
    for (const Bytes& record : records_) next = std::ranges::copy(record, next).out;
    wait();
  }

 private:
  std::barrier<> barrier_;
  std::vector<Bytes> records_;
};

AllGather Rank::all_gather() const {
  return [this](auto mine, auto all) { meeting_->gather(index_, mine, all); };
}

void Rank::barrier() const { meeting_->wait(); }

void Rank::connect(const Options& options) {
  if (!communicators_.empty()) communicator().synchronize();
  barrier();
  communicators_.emplace_back(index_, meeting_->ranks(), all_gather(), options);
  barrier();
}

void Rank::connect(int ranks, const AllGather& all_gather, const Options& options) {
  communicators_.emplace_back(index_, ranks, all_gather, options);
}

std::byte* Rank::store(const Bytes& contents, Place place) {
  if (contents.empty()) return nullptr;
  memory_.push_back(place == Place::kHeap ? communicator().allocate(contents.size())
                                          : device_.allocate(contents.size()));
  device_.upload(memory_.back().get(), contents);
  return static_cast<std::byte*>(memory_.back().get());
}

void Rank::free_memory() {
  communicator().synchronize();
  barrier();
  memory_.clear();
  barrier();
}

void run_unconnected(int ranks, const Body& body) {
  Meeting meeting(ranks);
  std::list<Rank> group;
  for (int index = 0; index < ranks; ++index) group.emplace_back(index, meeting);
  std::list<std::jthread> threads;
  for (Rank& rank : group) {
    threads.emplace_back([&] {
      SCOPED_TRACE("rank " + std::to_string(rank.index()));
      try {
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
      meeting.leave();
    });
  }
}

void run_alone(int index, const Body& body) {
  Meeting meeting(1);
  Rank rank(index, meeting);
  EXPECT_NO_THROW(body(rank));
}

void run_ranks(int ranks, const Body& body, const Options& options) {
  run_unconnected(ranks, [&](Rank& rank) {
    rank.connect(options);
    body(rank);
  });
}

void expect_error(const ExpectedError& expected, const std::function<void()>& action) {
  try {
    action();
    ADD_FAILURE() << "no error; expected " << testing::PrintToString(expected.phrases);
  } catch (const Error& error) {
    const std::string message = error.what();
    SCOPED_TRACE(message);
    EXPECT_EQ(error.code(), expected.code);
    EXPECT_EQ(error.culprit(), expected.culprit.value_or(error.culprit()));
    for (const std::string& phrase : expected.phrases) {
      EXPECT_NE(message.find(phrase), std::string::npos) << "it does not say: " << phrase;
    }
  }
}

void expect_failure(Rank& rank, const ExpectedError& expected, const std::function<void()>& call) {
  expect_error(expected, [&] {
    call();
    rank.communicator().synchronize();
  });
}

// NOLINTBEGIN(concurrency-mt-unsafe): the environment changes only while no ranks run.

Options test_options(std::size_t heap_bytes) {
  Options options{.heap_bytes = heap_bytes, .window_bytes = 4 * kMiB};
  if (std::getenv("SHUTTLE_TIMEOUT") == nullptr) options.timeout_seconds = 20;
  return options;
}

ScopedVariable::ScopedVariable(const char* name, const char* value) : name_(name) {
  if (const char* before = std::getenv(name)) before_ = before;
  ::setenv(name, value, /*replace=*/1);
}

ScopedVariable::~ScopedVariable() {
  if (before_) {
    ::setenv(name_, before_->c_str(), /*replace=*/1);
  } else {
    ::unsetenv(name_);
  }
}

// NOLINTEND(concurrency-mt-unsafe)

}  // namespace shuttle::test
