// An all-gather that damages one record gives a clear error or a working communicator.
#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "fuzz/clock.hpp"
#include "fuzz/targets.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::test::fuzz {
namespace {

struct RecordDamage {
  int round;
  int writer;
  std::optional<int> reader;  // All, if there is none.
  int offset;
  int bytes;
  std::int32_t value;
};

/// What the all-gather throws where a real one would time out.
struct RankLeft : std::exception {};

class Gathering {
 public:
  Gathering(int ranks, const RecordDamage& damage)
      : ranks_(ranks), damage_(damage), records_(ranks) {}

  void gather(int rank, std::span<const std::byte> mine, std::span<std::byte> all) {
    std::unique_lock lock(mutex_);
    const std::size_t round = records_[rank].size();
    records_[rank].emplace_back(mine.begin(), mine.end());
    changed_.notify_all();
    const auto complete = [&] {
      return std::ranges::all_of(records_, [&](const auto& sent) { return sent.size() > round; });
    };
    changed_.wait(lock, [&] { return complete() || rank_left_; });
    if (!complete()) throw RankLeft();
    for (int writer = 0; writer < ranks_; ++writer) {
      std::memcpy(&all[writer * mine.size()], records_[writer][round].data(), mine.size());
    }
    if (static_cast<int>(round) != damage_.round || damage_.reader.value_or(rank) != rank) return;
    std::memcpy(&all[damage_.writer * mine.size() + damage_.offset], &damage_.value, damage_.bytes);
  }

  void leave() {
    const std::scoped_lock lock(mutex_);
    rank_left_ = true;
    changed_.notify_all();
  }

 private:
  int ranks_;
  RecordDamage damage_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::vector<std::vector<std::byte>>> records_;  // By rank and round.
  bool rank_left_ = false;
};

template <typename Body>
void on_ranks(int ranks, Body body) {
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads[rank] = std::jthread(body, rank);
}

/// Each rank sends a row of its own number to the next.
void pass_rows_round(Communicator& comm) {
  constexpr int kHidden = 4;
  const std::int32_t next = (comm.rank() + 1) % comm.ranks();
  const Routing routing{
      .tokens = 1, .experts = comm.ranks(), .ids = ExpertIds{&next, Type::kInt32, 1}};
  const auto memory = comm.allocate(comm.handle_bytes(routing));
  const Handle handle = comm.plan(routing, memory.get());
  require(handle.rows == 1, "a communicator that started has the wrong rows");
  alignas(kRowAlignment) const std::array<std::int32_t, kHidden> x{comm.rank()};
  const auto output = comm.allocate(sizeof(x));
  comm.dispatch(handle, {x.data(), kHidden, Type::kInt32}, {output.get()});
  require((*static_cast<std::int32_t*>(output.get()) + 1) % comm.ranks() == comm.rank(),
          "a communicator that started has the wrong row");
}

void expect_clear(const Error& error, int ranks) {
  const std::string text = error.what();
  require(error.code() == ErrorCode::kSystem && error.culprit() >= 0 && error.culprit() < ranks &&
              text.find("start-up: on rank") != std::string::npos &&
              text.find("; ") != std::string::npos,
          "not an error with a rank and a remedy: " + text);
}

}  // namespace

bool fuzz_startup(Input input) {
  set_pace(Pace::kHurried);
  // libfabric would connect to a damaged address itself, out of the fence's reach.
  ::setenv("SHUTTLE_NETWORK", "wire", 1);  // NOLINT(concurrency-mt-unsafe): no rank runs yet.
  const int ranks = 2 + input.below(2);
  const bool nodes = input.below(4) == 0;
  Options options{.backend = Backend::kCpu,
                  .heap_bytes = input.flag() ? 1 << 16 : 0,
                  .window_bytes = 4 << 20,
                  .staging_bytes = input.flag() ? 1U << 16U : 0,
                  .timeout_seconds = 3600,
                  .warning_seconds = 3600};
  if (nodes) options.network.ranks_per_node = 1;

  // The last of these rounds is past the end. Few records have more than 128 bytes.
  RecordDamage damage{.round = input.below(nodes ? 18 : 8),
                      .writer = input.below(ranks),
                      .reader = {},
                      .offset = 0,
                      .bytes = input.flag() ? 4 : 1,
                      .value = input.word()};
  damage.offset = input.below(128 / damage.bytes) * damage.bytes +
                  (input.below(8) == 0 ? 128 * input.below(4) : 0);
  if (input.flag()) damage.reader = input.below(ranks);

  Gathering gathering(ranks, damage);
  std::vector<std::optional<Communicator>> group(ranks);
  on_ranks(ranks, [&](int rank) {
    try {
      group[rank].emplace(
          rank, ranks, [&](auto mine, auto all) { gathering.gather(rank, mine, all); }, options);
    } catch (const Error& error) {
      expect_clear(error, ranks);
    } catch (const RankLeft&) {
      require(damage.reader.has_value(), "ranks that read the same records made different rounds");
    }
    gathering.leave();
  });
  if (!std::ranges::all_of(group, [](const auto& comm) { return comm.has_value(); })) return true;

  on_ranks(ranks, [&](int rank) {
    try {
      pass_rows_round(*group[rank]);
    } catch (const Error& error) {
      // Ranks that read different records may differ on the group's identity.
      require(damage.reader && error.code() == ErrorCode::kMismatch, error.what());
    }
  });
  return false;
}

}  // namespace shuttle::test::fuzz
