// What a back end does for the runtime: it supplies memory, and runs the protocol's stages in
// order.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <variant>

#include "memory/gpu_interface.hpp"
#include "memory/memory.hpp"
#include "protocol/low_latency/arguments.hpp"
#include "protocol/sync/connect_check.hpp"
#include "protocol/sync/mask_changes.hpp"
#include "protocol/sync/refuse.hpp"
#include "protocol/throughput/balance/arguments.hpp"
#include "protocol/throughput/combine/arguments.hpp"
#include "protocol/throughput/dispatch/arguments.hpp"
#include "protocol/throughput/layout.hpp"
#include "protocol/throughput/list_experts.hpp"
#include "protocol/throughput/plan/plan.hpp"
#include "protocol/throughput/spread_weights.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::backend {

/// The arguments of one call. `protocol/stages.hpp` lists the stages that each runs.
using Task = std::variant<protocol::throughput::LayoutArgs, protocol::throughput::ListExpertsArgs,
                          protocol::throughput::SpreadWeightsArgs,
                          protocol::throughput::BalanceArgs, protocol::throughput::PlanArgs,
                          protocol::throughput::DispatchArgs, protocol::throughput::CombineArgs,
                          protocol::RefuseArgs, protocol::ConnectCheckArgs, protocol::MaskArgs,
                          protocol::low_latency::DispatchArgs, protocol::low_latency::CombineArgs>;

/// Its methods throw a Failure.
class Executor {
 public:
  virtual ~Executor() = default;

  virtual transport::MemorySystem& memory() = 0;
  /// Shared host memory that the stages can reach. On the CPU it is `memory()`.
  virtual transport::MemorySystem& host_memory() = 0;
  /// Null on the CPU.
  virtual std::shared_ptr<transport::GpuInterface> gpu_interface() = 0;
  /// Makes the stages ready for a group that spans nodes, before any task. `kernel_image` is the
  /// one that the port names, if any.
  virtual void span_nodes(const void* kernel_image) = 0;
  /// Zeroed host memory that the stages can write.
  virtual protocol::HostStatus& host_status() = 0;
  /// Keeps the ranks' mapped memory for as long as a task may run, which a graph can prolong.
  virtual void hold(std::shared_ptr<void> mappings) = 0;
  /// Memory for the stages that peers cannot reach. It may outlive the executor.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;

  [[nodiscard]] virtual int default_blocks(bool low_latency) const = 0;
  /// The most blocks that each rank may take, so that all the ranks on a device can run at once.
  [[nodiscard]] virtual int max_blocks(int ranks_on_same_sms) const = 0;

  /// Whether it has a GPU that no other communicator of this process uses.
  [[nodiscard]] virtual bool is_alone_on_gpu() const { return false; }

  [[nodiscard]] virtual CUstream_st* stream() const = 0;
  /// From now on others may queue work on that stream, which tasks must follow. Any thread may call
  /// it.
  virtual void share_stream() {}
  [[nodiscard]] virtual bool capturing(CUstream_st* stream) const = 0;

  /// No stage takes more than `blocks`, which stands in for `launch.sms`. A caller that has just
  /// asked whether `launch.stream` is capturing passes the answer, so that CUDA is asked once.
  virtual void run(const protocol::GroupContext& context, const Task& task, const Launch& launch,
                   int blocks, std::optional<bool> capturing = std::nullopt) = 0;
  /// Whether all tasks have ended. Throws if the device has failed.
  virtual bool idle() = 0;
  virtual void synchronize() = 0;
  /// Waits for all tasks outside graphs. Never throws.
  virtual void drain() noexcept = 0;
  /// Copies from the stages' memory, after the tasks so far.
  virtual void read(void* to, const void* from, std::size_t bytes) = 0;
  /// Copies to the stages' memory, and returns when that is done. No task may be running.
  virtual void write(void* to, const void* from, std::size_t bytes) = 0;
  /// Copies the flight recorder to the host status, and waits for no task. Any thread may call it.
  virtual void copy_flight_recorder(const protocol::GroupContext& context) = 0;
};

}  // namespace shuttle::backend
