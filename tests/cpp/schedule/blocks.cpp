// Implements the hooks: blocks as fibers, and their copies as actors that land bytes late.
#include "schedule/blocks.hpp"

#include <algorithm>
#include <list>
#include <memory>
#include <vector>

#include "schedule/copy.hpp"
#include "schedule/fiber.hpp"
#include "schedule/hooks.hpp"

namespace shuttle::test::schedule {
namespace {

Scheduler* scheduler = nullptr;

/// The copies that one block has started.
class Engine final : public Actor {
 public:
  enum class Kind : std::uint8_t { kStore, kTmaStore, kTmaCopy };

  explicit Engine(int of_rank) : Actor(of_rank) { carries = true; }

  void start(Kind kind, void* to, const void* from, std::size_t bytes) {
    const auto* source = static_cast<const std::byte*>(from);
    Pending& one = pending_.emplace_back();
    if (kind != Kind::kTmaCopy) {
      one.held.assign(source, source + bytes);
      source = one.held.data();
    }
    one.copy = {static_cast<std::byte*>(to), source, static_cast<int>(bytes)};
    tma_ = kind != Kind::kStore;
    ready = true;
  }

  void land_part() {
    Random& random = scheduler->random();
    Pending& one = pending_[random.bits() % pending_.size()];
    if (one.copy.bytes > 0) one.copy.land_part(random);
    if (one.copy.bytes > 0) return;
    std::swap(one, pending_.back());
    pending_.pop_back();
    ready = !pending_.empty();
  }

  void act() override {
    land_part();
    while (!scheduler->step() && ready && scheduler->random().percent(50)) land_part();
  }

  /// A stage has one mover, so its copies are all of one sort.
  [[nodiscard]] bool tma() const { return tma_; }

 private:
  struct Pending {
    Copy copy;
    std::vector<std::byte> held;
  };

  std::vector<Pending> pending_;
  bool tma_ = false;
};

class Block;
/// Null outside fibers, where the network uses the protocol's types too.
Block* running = nullptr;

/// A block, or a host.
class Block final : public Actor {
 public:
  /// `ended` is called outside the fiber.
  Block(int of_rank, const std::function<void()>& job, std::function<void()> ended)
      : Actor(of_rank), engine(of_rank), ended_(std::move(ended)) {
    if (spare().empty()) spare().push_back(std::make_unique<Fiber>());
    fiber_ = std::move(spare().back());
    spare().pop_back();
    fiber_->assign([job] {
      job();
      flush();  // As the end of a kernel does.
    });
    ready = true;
    scheduler->add(*this);
    scheduler->add(engine);
  }
  ~Block() override { spare().push_back(std::move(fiber_)); }

  void act() override {
    running = this;
    fiber_->resume();
    running = nullptr;
    if (fiber_->busy()) return;
    scheduler->remove(*this);
    scheduler->remove(engine);
    scheduler->note_progress();
    ended_();
  }

  void suspend() { fiber_->suspend(); }

  Engine engine;

 private:
  static std::vector<std::unique_ptr<Fiber>>& spare() {
    static std::vector<std::unique_ptr<Fiber>> fibers;
    return fibers;
  }

  std::unique_ptr<Fiber> fiber_;
  std::function<void()> ended_;
};

struct Hosts {
  std::list<Block> all;
  std::vector<bool> at_work;  // Neither ended, nor waiting at the barrier.
};
Hosts* hosts = nullptr;

void start_copy(Engine::Kind kind, void* to, const void* from, std::size_t bytes) {
  step();
  running->engine.start(kind, to, from, bytes);
}

}  // namespace

void run_hosts(Scheduler& chosen, int ranks, const std::function<void(int)>& host) {
  Hosts group{{}, std::vector<bool>(ranks, true)};
  scheduler = &chosen;
  hosts = &group;
  int left = ranks;
  for (int rank = 0; rank < ranks; ++rank) {
    group.all.emplace_back(
        rank, [&host, rank] { host(rank); },
        [&, rank] {
          group.at_work[rank] = false;
          --left;
        });
  }
  chosen.run([&] { return left == 0; },
             [&](int rank) {
               return std::ranges::count(group.at_work, true) == (group.at_work[rank] ? 1 : 0);
             });
  scheduler = nullptr;
  hosts = nullptr;
}

void barrier() {
  running->ready = false;
  hosts->at_work[running->rank] = false;
  if (std::ranges::count(hosts->at_work, true) == 0) {
    hosts->at_work.flip();
    for (Block& host : hosts->all) host.ready = true;
  }
  running->suspend();
}

void run_blocks(int count, const std::function<void(int)>& stage) {
  Block& host = *running;
  std::list<Block> blocks;
  int left = count;
  for (int index = 0; index < count; ++index) {
    blocks.emplace_back(
        host.rank, [&stage, index] { stage(index); }, [&] { host.ready = --left == 0; });
  }
  host.ready = false;
  host.suspend();
}

void step() {
  if (running != nullptr && scheduler->step()) running->suspend();
}

std::uint64_t now_ns() { return scheduler->now_ns(); }

void back_off(std::uint64_t polls) {
  constexpr std::uint64_t kManyPolls = 12;
  if (polls > kManyPolls) scheduler->be_fair_once();  // Blocks can keep each other awake.
  Block& block = *running;
  block.asleep = !block.polled_word_changed;
  if (scheduler->step() || block.asleep) block.suspend();
  block.polled = 0;
  block.polled_word_changed = false;
}

void store(void* to, const void* from, std::size_t bytes) {
  start_copy(Engine::Kind::kStore, to, from, bytes);
}

void tma_store(void* to, const void* from, std::size_t bytes) {
  start_copy(Engine::Kind::kTmaStore, to, from, bytes);
}

void tma_copy(void* to, const void* from, std::size_t bytes) {
  start_copy(Engine::Kind::kTmaCopy, to, from, bytes);
}

void flush() {
  for (step(); running->engine.ready; step()) running->engine.land_part();
}

void fence(std::memory_order order) {
  const bool releases = order != std::memory_order_relaxed && order != std::memory_order_acquire;
  if (running != nullptr && releases && !running->engine.tma()) return flush();
  step();
}

void note_load(const void* word) {
  if (scheduler != nullptr) scheduler->note_load(word);
}

void note_change(const void* word) {
  if (scheduler != nullptr) scheduler->note_change(word);
}

}  // namespace shuttle::test::schedule
