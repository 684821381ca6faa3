// What the benchmarks share: their flags, and ranks as threads.
#pragma once

#include <algorithm>
#include <barrier>
#include <charconv>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "shuttle/communicator.hpp"

namespace shuttle::benchmark {

using Clock = std::chrono::steady_clock;
inline constexpr std::chrono::seconds kTimeout{60};

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

inline double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

/// Reads pairs such as `--tokens 128` into the variables that `flags` names.
inline void parse_flags(int argc, char** argv, const std::map<std::string_view, int*>& flags) {
  for (int i = 1; i < argc; i += 2) {
    const auto flag = flags.find(argv[i]);
    const std::string_view text = i + 1 < argc ? argv[i + 1] : "";
    int value = 0;
    const bool whole = std::from_chars(text.begin(), text.end(), value).ptr == text.end();
    if (flag == flags.end() || !whole || value < 1) {
      std::string usage = "each flag takes a positive number:";
      for (const auto& known : flags) usage.append(" ").append(known.first);
      throw std::invalid_argument(usage);
    }
    *flag->second = value;
  }
}

class RankThreads {
 public:
  explicit RankThreads(int ranks) : barrier_(ranks), parts_(ranks) {}

  [[nodiscard]] int ranks() const { return static_cast<int>(parts_.size()); }

  /// Runs `work(rank)` on a thread each. An exception ends the process: the others would wait.
  template <typename Work>
  void run(Work work) {
    std::vector<std::jthread> threads;
    threads.reserve(ranks());
    for (int rank = 0; rank < ranks(); ++rank) {
      threads.emplace_back([&work, rank] {
        try {
          work(rank);
        } catch (const std::exception& error) {
          std::cerr << error.what() << '\n';
          std::_Exit(1);
        }
      });
    }
  }

  void barrier() { barrier_.arrive_and_wait(); }

  AllGather all_gather(int rank) {
    return [this, rank](std::span<const std::byte> mine, std::span<std::byte> all) {
      parts_[rank] = mine;
      barrier();
      auto next = all.begin();
      for (const auto part : parts_) next = std::ranges::copy(part, next).out;
      barrier();
    };
  }

  template <typename T>
  std::vector<T> gather(int rank, const T& mine) {
    std::vector<T> all(ranks());
    all_gather(rank)(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }

  /// The seconds from the first rank's start of `work` to the last one's end.
  template <typename Work>
  double time(int rank, const Work& work) {
    barrier();
    const auto start = Clock::now();
    work();
    const auto end = std::ranges::max(gather(rank, Clock::now()));
    return std::chrono::duration<double>(end - std::ranges::min(gather(rank, start))).count();
  }

 private:
  std::barrier<> barrier_;
  std::vector<std::span<const std::byte>> parts_;
};

}  // namespace shuttle::benchmark
