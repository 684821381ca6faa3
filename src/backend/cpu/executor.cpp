#include "backend/cpu/executor.hpp"

#include <cstdlib>
#include <cstring>

#include "backend/cpu/low_latency_mover.hpp"
#include "backend/cpu/mover.hpp"
#include "backend/cpu/threads.hpp"
#include "common/failure.hpp"
#include "memory/host_memory.hpp"
#include "protocol/low_latency/combine_receive.hpp"
#include "protocol/low_latency/combine_send.hpp"
#include "protocol/low_latency/dispatch_receive.hpp"
#include "protocol/low_latency/dispatch_send.hpp"
#include "protocol/low_latency/membership.hpp"
#include "protocol/throughput/combine/combine.hpp"
#include "protocol/throughput/dispatch/deliver.hpp"
#include "protocol/throughput/dispatch/dispatch.hpp"
#include "protocol/throughput/dispatch/spread.hpp"

namespace shuttle::cpu {
namespace {

namespace low_latency = protocol::low_latency;
using protocol::Context;
using protocol::throughput::Peers;

void run_stages(const Context& context, const protocol::throughput::LayoutArgs& args, int threads) {
  run_on_threads(threads, [&](Thread thread) {
    protocol::throughput::LayoutScratch scratch;
    protocol::throughput::run_layout(thread, context, args, scratch);
  });
}

void run_stages(const Context& context, const protocol::throughput::PlanArgs& args, int threads) {
  run_on_threads(threads, [&](Thread thread) {
    protocol::throughput::PlanScratch scratch;
    protocol::throughput::run_plan(thread, context, args, scratch);
  });
}

void run_stages(const Context& context, const protocol::throughput::DispatchArgs& args,
                int threads) {
  run_on_threads(threads, [&](Thread thread) {
    Mover mover;
    Peers peers;
    protocol::throughput::DispatchScratch scratch;
    protocol::throughput::run_dispatch(thread, mover, context, args, peers, scratch);
  });
  run_on_threads(threads,
                 [&](Thread thread) { protocol::throughput::run_deliver(thread, context, args); });
  if (!args.routes.expert_major) return;
  run_on_threads(threads, [&](Thread thread) {
    Mover mover;
    protocol::throughput::SpreadScratch scratch;
    protocol::throughput::run_spread(thread, mover, context, args, scratch);
  });
}

void run_stages(const Context& context, const protocol::throughput::CombineArgs& args,
                int threads) {
  run_on_threads(threads, [&](Thread thread) {
    Mover mover;
    Peers peers;
    protocol::throughput::CombineScratch scratch;
    protocol::throughput::run_combine(thread, mover, context, args, peers, scratch);
  });
}

void run_stages(const Context& context, const protocol::RefuseArgs& args, int /*threads*/) {
  protocol::run_refuse(Thread(0, 1), context, args);
}

void run_stages(const Context& context, protocol::ConnectCheckArgs /*args*/, int /*threads*/) {
  protocol::run_connect_check(Thread(0, 1), context);
}

void run_stages(const Context& context, const protocol::MaskArgs& args, int /*threads*/) {
  protocol::run_masks(Thread(0, 1), context, args);
}

void update_membership(const Context& context, const low_latency::CommonArgs& args,
                       bool before_send) {
  if (context.masks) low_latency::run_membership(Thread(0, 1), context, {args, before_send});
}

void run_stages(const Context& context, const low_latency::DispatchArgs& args, int threads) {
  if (args.send) {
    update_membership(context, args, /*before_send=*/true);
    run_on_threads(threads, [&](Thread thread) {
      LowLatencyMover mover;
      low_latency::DispatchSendScratch scratch;
      low_latency::run_dispatch_send(thread, mover, context, args, scratch);
    });
  }
  if (!args.receive) return;
  update_membership(context, args, /*before_send=*/false);
  run_on_threads(threads, [&](Thread thread) {
    low_latency::DispatchReceiveScratch scratch;
    LowLatencyMover mover;
    low_latency::run_dispatch_receive(thread, mover, context, args, scratch);
  });
}

void run_stages(const Context& context, const low_latency::CombineArgs& args, int threads) {
  if (args.send) {
    update_membership(context, args, /*before_send=*/true);
    run_on_threads(threads, [&](Thread thread) {
      low_latency::CombineSendScratch scratch;
      LowLatencyMover mover;
      low_latency::run_combine_send(thread, mover, context, args, scratch);
    });
  }
  if (!args.receive) return;
  update_membership(context, args, /*before_send=*/false);
  run_on_threads(threads, [&](Thread thread) {
    LowLatencyMover mover;
    low_latency::CombineReceiveScratch scratch;
    low_latency::run_combine_receive(thread, mover, context, args, scratch);
  });
}

class Executor final : public backend::Executor {
 public:
  transport::MemorySystem& memory() override { return memory_; }
  std::shared_ptr<transport::GpuInterface> gpu_interface() override { return nullptr; }
  void span_nodes(const void* /*kernel_image*/) override {}
  protocol::HostStatus& host_status() override { return host_status_; }
  void hold(std::shared_ptr<void> mappings) override { mappings_ = std::move(mappings); }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    constexpr std::size_t kCacheLine = 64;
    void* memory = nullptr;
    if (bytes > PTRDIFF_MAX || ::posix_memalign(&memory, kCacheLine, bytes) != 0) {
      throw Failure(concat("cannot allocate ", bytes, " bytes"), "ask for less");
    }
    return {memory, [](void* start) { std::free(start); }};
  }

  [[nodiscard]] int default_blocks(bool /*low_latency*/) const override { return 1; }
  [[nodiscard]] int max_blocks(int /*ranks_on_device*/) const override { return kMaxThreads; }

  [[nodiscard]] CUstream_st* stream() const override { return nullptr; }
  [[nodiscard]] bool capturing(CUstream_st* /*stream*/) const override { return false; }

  void run(const protocol::GroupContext& context, const backend::Task& task,
           const Launch& /*launch*/, int blocks, std::optional<bool> /*capturing*/) override {
    std::visit([&](const auto& args) { run_stages(context, args, blocks); }, task);
  }

  bool idle() override { return true; }
  void synchronize() override {}
  void drain() noexcept override {}
  void read(void* to, const void* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void copy_flight_recorder(const Context& context) override {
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
