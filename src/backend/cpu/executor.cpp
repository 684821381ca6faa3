#include "backend/cpu/executor.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "backend/cpu/low_latency_mover.hpp"
#include "backend/cpu/mover.hpp"
#include "backend/cpu/threads.hpp"
#include "common/failure.hpp"
#include "memory/host_memory.hpp"
#include "protocol/stages.hpp"

namespace shuttle::cpu {
namespace {

namespace stage = protocol::stage;
using protocol::AnyGroup;
using protocol::GroupContext;

/// Runs one block of a stage, with what that declares.
template <typename Stage>
void run_block(Thread thread, const typename Stage::template Context<AnyGroup>& context,
               const typename Stage::Args& args) {
  using Scratch = Stage::template Scratch<AnyGroup>;
  using WarpScratch = Stage::template WarpScratch<AnyGroup>;
  if constexpr (Stage::kMoves != stage::Moves::kNothing) {
    std::conditional_t<Stage::kMoves == stage::Moves::kLowLatencyRows, LowLatencyMover, Mover>
        mover;
    Scratch scratch;
    if constexpr (std::is_empty_v<WarpScratch>) {
      Stage::run(thread, mover, context, args, scratch);
    } else {
      WarpScratch warp_scratch;
      Stage::run(thread, mover, context, args, scratch, warp_scratch);
    }
  } else if constexpr (std::is_empty_v<Scratch>) {
    Stage::run(thread, context, args);
  } else {
    Scratch scratch;
    Stage::run(thread, context, args, scratch);
  }
}

class Executor final : public backend::Executor {
 public:
  transport::MemorySystem& memory() override { return memory_; }
  transport::MemorySystem& host_memory() override { return memory_; }
  std::shared_ptr<transport::GpuInterface> gpu_interface() override { return nullptr; }
  void span_nodes(const void* /*kernel_image*/) override {}
  protocol::HostStatus& host_status() override { return host_status_; }
  void hold(std::shared_ptr<void> mappings) override { mappings_ = std::move(mappings); }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    void* memory = nullptr;
    if (bytes > PTRDIFF_MAX || ::posix_memalign(&memory, alignof(protocol::State), bytes) != 0) {
      throw Failure(concat("cannot allocate ", bytes, " bytes"), "ask for less");
    }
    return {memory, [](void* start) { std::free(start); }};
  }

  [[nodiscard]] int default_blocks(bool /*low_latency*/) const override { return 1; }
  [[nodiscard]] int max_blocks(int /*ranks_on_same_sms*/) const override { return kMaxThreads; }

  [[nodiscard]] CUstream_st* stream() const override { return nullptr; }
  [[nodiscard]] bool capturing(CUstream_st* /*stream*/) const override { return false; }

  void run(const GroupContext& context, const backend::Task& task, const Launch& /*launch*/,
           int blocks, std::optional<bool> /*capturing*/) override {
    const auto run_stage = [&]<typename Stage, typename Work>(Stage, const auto& args, Work work) {
      if constexpr (std::is_same_v<Work, stage::OneBlock>) {
        run_block<Stage>(Thread(0, 1), context, args);
      } else {
        run_on_threads(std::min(blocks, work.max_blocks),
                       [&](Thread thread) { run_block<Stage>(thread, context, args); });
      }
    };
    std::visit([&](const auto& args) { stage::for_each(context, args, run_stage); }, task);
  }

  bool idle() override { return true; }
  void synchronize() override {}
  void drain() noexcept override {}
  void read(void* to, const void* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void write(void* to, const void* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void copy_flight_recorder(const GroupContext& context) override {
    context.state().flight_recorder.copy_to(host_status_.flight_recorder, context.ranks);
  }

 private:
  static constexpr int kMaxThreads = 8;  // They are started for each stage.

  transport::HostMemory memory_;
  protocol::HostStatus host_status_{};
  std::shared_ptr<void> mappings_;
};

}  // namespace

std::unique_ptr<backend::Executor> make_executor() { return std::make_unique<Executor>(); }

}  // namespace shuttle::cpu
