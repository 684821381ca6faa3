// Usage: mixed_group [ROUNDS [TOKENS [SMS]]]
//
// A GPU rank and a CPU rank exchange rows through host memory, and compare every byte. The CPU sees
// the GPU's writes as they come over PCIe, so this fails if a signal can overtake its rows. Ranks
// that share a GPU share its L2 cache, and never see that. Without a GPU both are CPU ranks.
#include <algorithm>
#include <array>
#include <atomic>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <future>
#include <iostream>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "shuttle/communicator.hpp"
#include "support/device.hpp"

namespace shuttle::test {
namespace {

constexpr int kRanks = 2;  // Each has one expert, and sends all of its tokens to the other's.
constexpr int kHidden = 3584;
constexpr std::size_t kRowBytes = kHidden * sizeof(std::uint16_t);
constexpr int kFewTokens = 2;
constexpr int kLongTokens = 640;  // They go round the rings of the smallest window several times.
constexpr int kShifts = 61;

enum class Mode : std::uint8_t { kLowLatency, kThroughput };

struct Trial {
  int rounds = 300;
  int tokens = 64;
  int sms = 64;  // A signal overtakes rows only while many blocks keep the link busy.
};

/// Normal BF16 numbers, which a sum of one term with a weight of 1 gives back unchanged.
Bytes rows_of(int rank) {
  std::vector<std::uint16_t> values(std::size_t{kLongTokens + kShifts} * kHidden);
  std::minstd_rand random(rank + 1);
  for (std::uint16_t& value : values) value = (random() & 0x8fffU) | 0x3000U;
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

class Pair {
 public:
  AllGather all_gather(int rank) {
    return [this, rank](std::span<const std::byte> mine, std::span<std::byte> all) {
      parts_[rank] = mine;
      barrier_.arrive_and_wait();
      std::ranges::copy(parts_[1], std::ranges::copy(parts_[0], all.begin()).out);
      barrier_.arrive_and_wait();
    };
  }

 private:
  std::barrier<> barrier_{kRanks};
  std::array<std::span<const std::byte>, kRanks> parts_;
};

class MixedRank {
 public:
  MixedRank(int rank, Mode mode, const Trial& trial, Pair& pair)
      : rank_(rank),
        mode_(mode),
        trial_(trial),
        backend_(rank == 0 ? default_backend() : Backend::kCpu),
        communicator_(rank, kRanks, pair.all_gather(rank),
                      {.backend = backend_,
                       .window_bytes = std::size_t{4} << 20U,
                       .staging_bytes = staging_bytes({kRanks, trial.tokens, kHidden, 1}),
                       .timeout_seconds = 20,
                       .peer_access = false}) {}

  void run(const std::atomic<bool>& failed) {
    for (int round = 0; round < trial_.rounds && !failed; ++round) {
      // Each round starts at another row, so whatever an earlier one left behind is wrong.
      const std::size_t start = round % kShifts * kRowBytes;
      const int sent = tokens_of(rank_, round);
      const int received = tokens_of(1 - rank_, round);
      const std::byte* x = static_cast<std::byte*>(x_.get()) + start;
      if (mode_ == Mode::kLowLatency) {
        low_latency_round(x, sent);
      } else {
        throughput_round(x, sent, received);
      }
      communicator_.wait_for_calls();
      expect_rows("dispatch", round, received_.get(), received, &peers_rows_[start]);
      expect_rows("combine", round, combined_.get(), sent, &own_rows_[start]);
    }
  }

 private:
  /// The ranks take turns to send many. So the CPU rank has little else to do when the GPU's
  /// dispatch or combine is large, and is already polling when its signal comes.
  [[nodiscard]] int tokens_of(int rank, int round) const {
    if (round % kRanks != rank) return kFewTokens;
    return mode_ == Mode::kThroughput && round % 200 >= 198 ? kLongTokens : trial_.tokens;
  }

  [[nodiscard]] Launch launch() const {
    return {.stream = device_.stream(), .sms = backend_ == Backend::kCuda ? trial_.sms : 1};
  }
  [[nodiscard]] ExpertIds ids() const { return {ids_.get(), Type::kInt32, 1}; }

  void low_latency_round(const std::byte* x, int tokens) {
    const LowLatencyHandle handle{handle_.get(), tokens, trial_.tokens, kRanks, 1};
    communicator_.low_latency_dispatch(
        handle, {.x = x, .hidden = kHidden, .ids = ids()},
        {.x = received_.get(), .counts = static_cast<std::int32_t*>(counts_.get())}, launch());
    communicator_.low_latency_combine(
        handle,
        {.x = received_.get(), .hidden = kHidden, .weights = static_cast<float*>(weights_.get())},
        {.x = combined_.get()}, launch());
  }

  void throughput_round(const std::byte* x, int tokens, int rows) {
    const Handle handle =
        communicator_.plan({.tokens = tokens, .experts = kRanks, .ids = ids(), .max_rows = rows},
                           handle_.get(), launch());
    communicator_.dispatch(handle, {.x = x, .hidden = kHidden}, {.x = received_.get()}, launch());
    communicator_.combine(handle, {.x = received_.get(), .hidden = kHidden}, {.x = combined_.get()},
                          launch());
  }

  void expect_rows(const char* call, int round, const void* result, int rows,
                   const std::byte* expected) const {
    Bytes copy;
    if (backend_ == Backend::kCuda) copy = device_.download(result, rows * kRowBytes);
    const std::byte* found = copy.empty() ? static_cast<const std::byte*>(result) : copy.data();
    for (int row = 0; row < rows; ++row) {
      if (std::memcmp(found + row * kRowBytes, expected + row * kRowBytes, kRowBytes) == 0)
        continue;
      throw std::runtime_error("rank " + std::to_string(rank_) + ", round " +
                               std::to_string(round) + ": row " + std::to_string(row) + " of the " +
                               call + " is wrong");
    }
  }

  template <typename T>
  [[nodiscard]] std::shared_ptr<void> stored(const std::vector<T>& values) const {
    const auto bytes = std::as_bytes(std::span(values));
    std::shared_ptr<void> memory = device_.allocate(bytes.size());
    device_.upload(memory.get(), {bytes.begin(), bytes.end()});
    return memory;
  }

  int rank_;
  Mode mode_;
  Trial trial_;
  Backend backend_;
  Device device_{backend_};
  Bytes own_rows_ = rows_of(rank_);
  Bytes peers_rows_ = rows_of(1 - rank_);
  std::shared_ptr<void> x_ = stored(own_rows_);
  std::shared_ptr<void> ids_ = stored(std::vector<std::int32_t>(kLongTokens, 1 - rank_));
  std::shared_ptr<void> weights_ = stored(std::vector<float>(kLongTokens, 1));
  std::shared_ptr<void> received_ = device_.allocate(kRowBytes * kRanks * kLongTokens);
  std::shared_ptr<void> combined_ = device_.allocate(kRowBytes * kLongTokens);
  std::shared_ptr<void> counts_ = device_.allocate(sizeof(std::int32_t));
  Communicator communicator_;  // After the memory above, so that its calls end before that goes.
  std::shared_ptr<void> handle_ = communicator_.allocate(std::max(
      communicator_.handle_bytes({.tokens = kLongTokens, .experts = kRanks, .ids = ids()}),
      communicator_.low_latency_handle_bytes({nullptr, trial_.tokens, trial_.tokens, kRanks, 1})));
};

/// A rank that fails ends, and that fails its peer. The mode that fails first stops the other.
void run_mode(Mode mode, const Trial& trial, std::atomic<bool>& failed) {
  const std::string name = mode == Mode::kLowLatency ? "low latency: " : "throughput: ";
  const auto start = std::chrono::steady_clock::now();
  Pair pair;
  std::array<std::future<void>, kRanks> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks[rank] = std::async(std::launch::async,
                             [&, rank] { MixedRank(rank, mode, trial, pair).run(failed); });
  }
  std::string errors;
  for (std::future<void>& rank : ranks) {
    try {
      rank.get();
    } catch (const std::exception& error) {
      errors += name + error.what() + "\n";
    }
  }
  if (errors.empty() ? failed.load() : failed.exchange(true)) return;
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  std::cout << (errors.empty() ? name + std::to_string(trial.rounds) + " rounds are exact, in " +
                                     std::to_string(took.count()) + " s\n"
                               : errors)
            << std::flush;
}

Trial trial_from(std::span<char*> arguments) {
  Trial trial;
  const std::array fields{&trial.rounds, &trial.tokens, &trial.sms};
  for (std::size_t i = 0; i < std::min(arguments.size(), fields.size()); ++i)
    *fields[i] = std::stoi(arguments[i]);
  if (arguments.size() > fields.size() || trial.rounds < 1 || trial.tokens < kFewTokens ||
      trial.tokens > kLongTokens || trial.sms < 1) {
    throw std::invalid_argument("usage: mixed_group [ROUNDS [TOKENS [SMS]]], with 2 to 640 tokens");
  }
  return trial;
}

}  // namespace
}  // namespace shuttle::test

int main(int argc, char** argv) try {
  using shuttle::test::Mode;
  const auto trial = shuttle::test::trial_from(std::span(argv, argc).subspan(1));
  std::cout << (shuttle::test::on_gpu() ? "A GPU rank and a CPU rank\n" : "Two CPU ranks\n");
  // The modes have a group each, and run at once, which keeps the link busier.
  std::atomic<bool> failed = false;
  auto throughput =
      std::async(std::launch::async, [&] { run_mode(Mode::kThroughput, trial, failed); });
  run_mode(Mode::kLowLatency, trial, failed);
  throughput.get();
  return failed ? 1 : 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
