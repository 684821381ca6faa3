// Start-up, as a series of the caller's all-gathers. Each also carries whether a rank's work before
// it failed. So a failure on one rank is the same error on all of them, and none is left waiting in
// an all-gather that the others never reach.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "common/failure.hpp"

namespace shuttle::transport {

using AllGather = std::function<void(std::span<const std::byte>, std::span<std::byte>)>;

class StartupFailure : public std::runtime_error {
 public:
  StartupFailure(int culprit, const std::string& text)
      : std::runtime_error(text), culprit_(culprit) {}
  [[nodiscard]] int culprit() const { return culprit_; }

 private:
  int culprit_;
};

/// For a record's `valid`. A bool that holds any other byte than 0 or 1 must not even be read.
template <typename... Bools>
bool are_flags(const Bools&... flags) {
  static_assert((std::is_same_v<Bools, bool> && ...));
  return ((*reinterpret_cast<const unsigned char*>(&flags) <= 1) && ...);
}

class Bootstrap {
 public:
  static constexpr std::size_t kRecordBytes = 512;  // What a rank gives to each all-gather.

  Bootstrap(int rank, int ranks, const AllGather& all_gather)
      : rank_(rank), ranks_(ranks), all_gather_(all_gather) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }

  /// Runs `work` on every rank and returns what each one's gave. A result that some bytes would
  /// make unsafe to use has a member `valid()`, which is asked first.
  template <typename Work>
  [[nodiscard]] auto gather(Work work) const {
    using Result = decltype(work());
    static_assert(std::is_trivially_copyable_v<Result> && sizeof(Result) <= kBodyBytes);
    Record mine{kVersion, rank_, 0, {}};
    try {
      const Result result = work();
      std::memcpy(mine.body.data(), &result, sizeof(result));
    } catch (const std::exception& error) {
      mine.failed = kFailed;
      std::strncpy(mine.body.data(), error.what(), kBodyBytes - 1);
    }
    const std::vector<Record> records = exchange(mine);
    std::vector<Result> results(records.size());
    for (std::size_t i = 0; i < records.size(); ++i) {
      std::memcpy(&results[i], records[i].body.data(), sizeof(Result));
      if constexpr (requires { results[i].valid(); }) {
        if (!results[i].valid()) throw StartupFailure(static_cast<int>(i), kOutOfRange);
      }
    }
    return results;
  }

  template <typename Work>
  void run(Work work) const {
    std::ignore = gather([&] { return work(), 0; });
  }

 private:
  // The record's size and its first member never change, so that any two releases can tell each
  // other apart. Raise the version whenever ranks' messages or shared layouts change.
  static constexpr std::uint64_t kVersion = 0x53'48'54'4c'00'00'00'07;  // "SHTL", then the number.
  static constexpr std::size_t kBodyBytes = 496;
  // No stray bit makes a result pass for the text of an error.
  static constexpr std::int32_t kFailed = 0x46'41'49'4c;
  static constexpr const char* kOutOfRange =
      "its record holds a value out of range; check the all-gather";
  struct Record {
    std::uint64_t version;
    std::int32_t rank;
    std::int32_t failed;
    std::array<char, kBodyBytes> body;
  };
  static_assert(sizeof(Record) == kRecordBytes);

  [[nodiscard]] std::vector<Record> exchange(const Record& mine) const {
    std::vector<Record> records(ranks_);
    all_gather_(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(records)));
    for (int rank = 0; rank < ranks_; ++rank) {
      Record& record = records[rank];
      record.body.back() = '\0';
      if (record.version != kVersion) {
        throw StartupFailure(rank,
                             "its record is not from this release of Shuttle; install the "
                             "same release on every rank, and check the all-gather");
      }
      if (record.rank != rank) {
        throw StartupFailure(rank, concat("it calls itself rank ", record.rank,
                                          "; pass each rank its index in the all-gather"));
      }
      if (record.failed == kFailed) throw StartupFailure(rank, record.body.data());
      if (record.failed != 0) throw StartupFailure(rank, kOutOfRange);
    }
    return records;
  }

  int rank_;
  int ranks_;
  const AllGather& all_gather_;
};

}  // namespace shuttle::transport
