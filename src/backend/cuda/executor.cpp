#include "backend/cuda/executor.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <optional>
#include <thread>

#include "backend/cuda/graph_lease.hpp"
#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/owned.hpp"
#include "backend/cuda/stream_order.hpp"
#include "common/failure.hpp"
#include "memory/cuda_memory.hpp"
#include "protocol/low_latency/membership.hpp"
#include "protocol/low_latency/mover.hpp"

namespace shuttle::cuda_backend {
namespace {

namespace stages = protocol::low_latency;
using Context = protocol::GroupContext;  // A kernel takes as much of it as it declares.
using transport::Device;
using transport::require;

std::shared_ptr<protocol::HostStatus> make_host_status(const Device& device) {
  void* memory = nullptr;  // With unified addressing, the device uses the host's address.
  require(cudaHostAlloc(&memory, sizeof(protocol::HostStatus), cudaHostAllocMapped),
          "pin host memory");
  return own(device, new (memory) protocol::HostStatus{}, cudaFreeHost);
}

class Executor final : public backend::Executor {
 public:
  Executor(CUstream_st* stream, bool force_vectors)
      : order_(device_, stream),
        memory_(device_, order_.stream()),
        path_(choose_path(device_, force_vectors)) {}

  transport::MemorySystem& memory() override { return memory_; }
  protocol::HostStatus& host_status() override { return *host_status_; }

  std::shared_ptr<transport::GpuInterface> gpu_interface() override {
    const Device::Scope scope(device_);
    if (!gpu_) gpu_ = std::make_shared<GpuInterface>(device_, stream());
    return gpu_;
  }

  void span_nodes(const void* kernel_image) override {
    const Device::Scope scope(device_);
    gpu_interface();
    gpu_->load_kernels(kernel_image);
    kernels_ = KernelTable(path_, gpu_.get());
  }

  void hold(std::shared_ptr<void> mappings) override {
    resources_ =
        std::make_shared<std::array<std::shared_ptr<void>, 2>>(std::array<std::shared_ptr<void>, 2>{
            host_status_, std::move(mappings)});  // The mailbox goes last.
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    const Device::Scope scope(device_);
    void* memory = nullptr;
    require(cudaMalloc(&memory, bytes), concat("allocate ", bytes, " bytes on the GPU").c_str(),
            "free some of its memory");
    return own(device_, memory, cudaFree);
  }

  [[nodiscard]] int default_blocks(bool low_latency) const override {
    return low_latency ? INT_MAX : kDefaultSms;
  }

  /// A block takes a whole SM and may wait for any peer, so every rank on the card needs its share.
  [[nodiscard]] int max_blocks(int ranks_on_device) const override {
    if (sms_ < ranks_on_device) {
      throw Failure(concat(ranks_on_device, " ranks share a GPU with ", sms_, " SMs"),
                    "give every rank at least one SM");
    }
    return sms_ / ranks_on_device;
  }

  [[nodiscard]] CUstream_st* stream() const override { return order_.stream(); }

  [[nodiscard]] bool capturing(CUstream_st* stream) const override {
    const Device::Scope scope(device_);
    return order_.is_capturing(stream);
  }

  void run(const Context& context, const backend::Task& task, const Launch& launch, int blocks,
           std::optional<bool> capturing) override {
    const Device::Scope scope(device_);
    const auto launch_with = [&](const Context& given) {
      std::visit([&](const auto& args) { launch_stages(given, args, blocks); }, task);
    };
    const auto [chosen, captured] = order_.begin(launch, capturing);
    current_ = chosen;
    if (captured) {
      lease_to_graph(chosen, resources_);
      Context in_graph = context;
      in_graph.captured = true;
      launch_with(in_graph);
    } else {
      launch_with(context);
    }
    order_.end(launch, chosen);
  }

  bool idle() override {
    const Device::Scope scope(device_);
    return order_.idle();
  }

  void synchronize() override {
    const Device::Scope scope(device_);
    order_.synchronize();
  }

  void drain() noexcept override {
    const Device::Cleanup cleanup(device_);
    order_.drain();
    release_ended_leases();
  }

  void read(void* to, const void* from, std::size_t bytes) override {
    synchronize();  // First: a copy to pageable memory that has to wait can block other threads.
    const Device::Scope scope(device_);
    require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream()), "read GPU memory");
    synchronize();
  }

  /// A copy can queue behind a kernel, and is then not waited for: a stage that waits long leaves a
  /// copy of its own.
  void copy_flight_recorder(const protocol::Context& context) override {
    const Device::Cleanup relaxed(device_);  // Some thread may be capturing.
    const auto side = make_stream(device_);
    require(cudaMemcpyAsync(&host_status_->flight_recorder, &context.state().flight_recorder,
                            sizeof(protocol::FlightRecorder), cudaMemcpyDeviceToHost, side.get()),
            "read GPU memory");
    const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
    while (!is_idle(side.get()) && std::chrono::steady_clock::now() < end) {
      std::this_thread::yield();
    }
  }

 private:
  static constexpr int kDefaultSms = 16;

  /// Launches one block for each `grain` of `work`, at least one and at most `most`.
  template <typename Args>
  void launch(const Kernel& kernel, const Context& context, const Args& args, std::int64_t work,
              std::int64_t grain, int most) const {
    const auto blocks = std::clamp<std::int64_t>(protocol::ceil_div(work, grain), 1, most);
    std::array<void*, 2> parameters{const_cast<Context*>(&context), const_cast<Args*>(&args)};
    CUlaunchAttribute pdl{};
    pdl.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    pdl.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(blocks),
                                .gridDimY = 1,
                                .gridDimZ = 1,
                                .blockDimX = static_cast<unsigned>(kernel.threads),
                                .blockDimY = 1,
                                .blockDimZ = 1,
                                .sharedMemBytes = static_cast<unsigned>(kernel.shared_bytes),
                                .hStream = current_,
                                .attrs = &pdl,
                                // Only code for sm_90 and later has the instruction that waits.
                                .numAttrs = kernel.uses_pdl && path_ == CopyPath::kTma ? 1U : 0U};
    require(
        transport::driver().cuLaunchKernelEx(&config, kernel.function, parameters.data(), nullptr),
        "launch a kernel");
  }

  void launch_stages(const Context& context, const protocol::throughput::LayoutArgs& args,
                     int most) const {
    launch(kernels_.layout, context, args, args.ids.tokens, kernels_.layout.threads, most);
  }

  void launch_stages(const Context& context, const protocol::throughput::PlanArgs& args,
                     int most) const {
    launch(kernels_.plan, context, args, args.routes.tokens, 256, most);
  }

  /// Across nodes a rank may relay any number of tokens, however few it has itself.
  void launch_stages(const Context& context, const protocol::throughput::DispatchArgs& args,
                     int most) const {
    const std::int64_t rows = args.header.rows_held;
    launch(kernels_.dispatch, context, args,
           context.spans_nodes() ? most : args.routes.tokens + rows, 1, most);
    launch(kernels_.deliver, context, args, rows * std::max(args.record.topk, 1),
           4 * kernels_.deliver.threads, most);
    if (args.routes.expert_major) launch(kernels_.spread, context, args, rows, 1, most);
  }

  void launch_stages(const Context& context, const protocol::throughput::CombineArgs& args,
                     int most) const {
    const std::int64_t rows = args.routes.tokens + args.header.rows_held;
    launch(kernels_.combine, context, args, context.spans_nodes() ? most : rows, 1, most);
  }

  void launch_stages(const Context& context, const protocol::RefuseArgs& args, int /*most*/) const {
    launch(kernels_.refuse, context, args, 1, 1, 1);
  }

  void launch_stages(const Context& context, const protocol::ConnectCheckArgs& args,
                     int /*most*/) const {
    launch(kernels_.connect_check, context, args, 1, 1, 1);
  }

  void launch_stages(const Context& context, const protocol::MaskArgs& args, int /*most*/) const {
    launch(kernels_.masks, context, args, 1, 1, 1);
  }

  [[nodiscard]] const low_latency::Kernels& low_latency_kernels(const Context& context) const {
    return context.masks ? kernels_.masking : kernels_.plain;
  }

  void update_membership(const Context& context, const stages::CommonArgs& args,
                         bool before_send) const {
    if (context.masks)
      launch(kernels_.membership, context, stages::MembershipArgs{args, before_send}, 1, 1, 1);
  }

  /// A receive leaves one SM free, where another communicator's send can run. Two ranks that start
  /// their streams in different orders would otherwise wait for each other.
  [[nodiscard]] int waiting(int most) const { return std::max(std::min(most, sms_ - 1), 1); }

  void launch_stages(const Context& context, const stages::DispatchArgs& args, int most) const {
    constexpr std::int64_t kGrain = 4 * stages::kStepBytes;
    const std::int64_t bytes = std::int64_t{args.routes.tokens} * args.row_bytes;
    const std::int64_t index_block = bytes > kGrain ? kGrain : 0;
    if (args.send) {
      update_membership(context, args, /*before_send=*/true);
      launch(low_latency_kernels(context).dispatch_send, context, args, bytes + index_block, kGrain,
             most);
    }
    if (!args.receive) return;
    update_membership(context, args, /*before_send=*/false);
    launch(low_latency_kernels(context).dispatch_receive, context, args,
           std::int64_t{args.routes.max_rows} * args.row_split.count, 1, waiting(most));
  }

  void launch_stages(const Context& context, const stages::CombineArgs& args, int most) const {
    const std::int64_t parts =
        std::max(args.row_bytes / protocol::kVectorBytes / stages::kMinPartVectors, 1);
    if (args.send) {
      update_membership(context, args, /*before_send=*/true);
      launch(low_latency_kernels(context).combine_send, context, args,
             std::int64_t{args.routes.max_rows} * args.split.count, 1, most);
    }
    if (!args.receive) return;
    update_membership(context, args, /*before_send=*/false);
    launch(low_latency_kernels(context).combine_receive, context, args, args.routes.tokens * parts,
           1, waiting(most));
  }

  Device device_;
  int sms_ = device_.attribute(cudaDevAttrMultiProcessorCount);
  StreamOrder order_;
  std::shared_ptr<protocol::HostStatus> host_status_ = make_host_status(device_);
  transport::CudaMemory memory_;
  CUstream current_ = nullptr;       // Of the task being launched.
  std::shared_ptr<void> resources_;  // All that a kernel can touch.

  CopyPath path_;
  std::shared_ptr<GpuInterface> gpu_;  // Only across nodes.
  KernelTable kernels_{path_};
};

}  // namespace

bool available() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) == cudaSuccess) return devices > 0;
  cudaGetLastError();
  return false;
}

std::unique_ptr<backend::Executor> make_executor(CUstream_st* stream, bool force_vectors) {
  release_ended_leases();
  return std::make_unique<Executor>(stream, force_vectors);
}

}  // namespace shuttle::cuda_backend
