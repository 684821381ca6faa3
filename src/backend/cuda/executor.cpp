#include "backend/cuda/executor.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <optional>
#include <thread>

#include "backend/cuda/graph_lease.hpp"
#include "backend/cuda/kernel_table.hpp"
#include "common/failure.hpp"
#include "common/process.hpp"
#include "memory/cuda_memory.hpp"
#include "protocol/low_latency/membership.hpp"
#include "protocol/low_latency/mover.hpp"

namespace shuttle::cuda_backend {
namespace {

namespace stages = protocol::low_latency;
using Context = protocol::GroupContext;  // A kernel takes as much of it as it declares.
using transport::Device;
using transport::require;

/// Owns a CUDA object, which `release` gives back.
template <typename T>
std::shared_ptr<T> own(const Device& device, T* object, auto release) {
  return {object, [device, release, maker = transport::Process()](T* owned) {
            if (!maker.is_current()) return;
            const Device::Cleanup cleanup(device);
            release(owned);
          }};
}

std::shared_ptr<CUstream_st> make_stream(const Device& device, CUstream_st* given) {
  if (given != nullptr) return {given, [](CUstream_st* /*callers*/) {}};
  int highest = 0;
  require(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "query stream priorities");
  return own(device, create_stream(highest), cudaStreamDestroy);
}

std::shared_ptr<CUevent_st> make_event(const Device& device) {
  cudaEvent_t event = nullptr;
  require(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return own(device, event, cudaEventDestroy);
}

std::shared_ptr<protocol::HostStatus> make_host_status(const Device& device) {
  void* memory = nullptr;  // With unified addressing, the device uses the host's address.
  require(cudaHostAlloc(&memory, sizeof(protocol::HostStatus), cudaHostAllocMapped),
          "pin host memory");
  return own(device, new (memory) protocol::HostStatus{}, cudaFreeHost);
}

class Executor final : public backend::Executor {
 public:
  Executor(CUstream_st* stream, bool force_vectors)
      : stream_(make_stream(device_, stream)),
        memory_(device_, stream_.get()),
        path_(choose_path(device_, force_vectors)) {}

  transport::MemorySystem& memory() override { return memory_; }
  protocol::HostStatus& host_status() override { return *host_status_; }

  std::shared_ptr<transport::GpuInterface> span_nodes() override {
    const auto gpu = std::make_shared<GpuInterface>(device_, stream());
    kernels_ = KernelTable(path_, gpu.get());
    return gpu;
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

  [[nodiscard]] CUstream_st* stream() const override { return stream_.get(); }

  [[nodiscard]] bool capturing(CUstream_st* stream) const override {
    const Device::Scope scope(device_);
    return is_capturing(stream);
  }

  void run(const Context& context, const backend::Task& task,
           const backend::Schedule& schedule) override {
    const Device::Scope scope(device_);
    const auto launch_with = [&](const Context& given) {
      std::visit([&](const auto& args) { launch_stages(given, args, schedule.blocks); }, task);
    };
    current_ = choose_stream(schedule);
    if (captured_) {
      Context in_graph = context;
      in_graph.captured = true;
      launch_with(in_graph);
    } else {
      launch_with(context);
    }
    if (schedule.done != nullptr) {
      require(cudaEventRecord(schedule.done, current_), "record the given event");
    }
    if (current_ != stream()) {
      require(cudaEventRecord(borrowed_.get(), current_), "order two streams");
      borrowed_from_ = current_;
    } else if (schedule.wait) {
      chain(stream(), schedule.stream);
    }
  }

  bool idle() override {
    const Device::Scope scope(device_);
    return ended(cudaEventQuery(borrowed_.get())) && ended(cudaStreamQuery(stream()));
  }

  void synchronize() override {
    const Device::Scope scope(device_);
    require(cudaEventSynchronize(borrowed_.get()), kFinishCalls);
    require(cudaStreamSynchronize(stream()), kFinishCalls);
  }

  void drain() noexcept override {
    const Device::Cleanup cleanup(device_);
    cudaEventSynchronize(borrowed_.get());
    cudaStreamSynchronize(stream());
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
    const auto side = make_stream(device_, nullptr);
    require(cudaMemcpyAsync(&host_status_->flight_recorder, &context.state().flight_recorder,
                            sizeof(protocol::FlightRecorder), cudaMemcpyDeviceToHost, side.get()),
            "read GPU memory");
    const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
    while (!ended(cudaStreamQuery(side.get())) && std::chrono::steady_clock::now() < end) {
      std::this_thread::yield();
    }
  }

 private:
  static constexpr int kDefaultSms = 16;
  static constexpr const char* kFinishCalls = "finish the calls on the GPU";

  static bool ended(cudaError_t query) {
    if (query == cudaErrorNotReady) return false;
    require(query, kFinishCalls);
    return true;
  }

  /// The stream to launch on, made to wait for all that the task must follow.
  ///
  /// A task that both follows the caller's stream and is waited for by it overlaps with nothing. If
  /// the communication stream is idle, running it on the caller's stream keeps the same order and
  /// saves two hops between streams, which cost as much as a small call's kernels.
  cudaStream_t choose_stream(const backend::Schedule& schedule) {
    const bool in_line = schedule.after == nullptr && schedule.wait &&
                         !is_capturing(schedule.stream) && ended(cudaStreamQuery(stream()));
    cudaStream_t chosen = in_line ? schedule.stream : stream();
    if (schedule.after != nullptr) {
      require(cudaStreamWaitEvent(chosen, schedule.after), "wait for the given event");
    } else {
      chain(schedule.stream, chosen);
    }
    captured_ = !in_line && is_capturing(chosen);
    if (captured_) {
      // Whoever replays the graph orders it with the other calls.
      lease_to_graph(chosen, resources_);
    } else if (borrowed_from_ && (borrowed_from_ != chosen || chosen == cudaStreamPerThread)) {
      require(cudaStreamWaitEvent(chosen, borrowed_.get()), "order two streams");
      borrowed_from_.reset();
    }
    return chosen;
  }

  static bool is_capturing(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    require(cudaStreamIsCapturing(stream, &status), "query a stream");
    return status != cudaStreamCaptureStatusNone;
  }

  /// Makes `follower` wait for the work now queued on `leader`.
  void chain(cudaStream_t leader, cudaStream_t follower) const {
    if (leader == follower) return;
    require(cudaEventRecord(link_.get(), leader), "order two streams");
    require(cudaStreamWaitEvent(follower, link_.get()), "order two streams");
  }

  /// Launches one block for each `grain` of `work`, at least one and at most `most`.
  template <typename Args>
  void launch(const Kernel& kernel, const Context& context, const Args& args, std::int64_t work,
              std::int64_t grain, int most) const {
    const auto blocks = std::clamp<std::int64_t>(protocol::ceil_div(work, grain), 1, most);
    std::array<void*, 2> parameters{const_cast<Context*>(&context), const_cast<Args*>(&args)};
    cudaLaunchAttribute pdl{cudaLaunchAttributeProgrammaticStreamSerialization, {}, {}};
    pdl.val.programmaticStreamSerializationAllowed = 1;
    // Only code for sm_90 and later has the instruction that waits.
    const unsigned attributes = kernel.uses_pdl && path_ == CopyPath::kTma ? 1 : 0;
    const cudaLaunchConfig_t config{
        dim3(blocks), dim3(kernel.threads), kernel.shared_bytes, current_, &pdl, attributes};
    require(cudaLaunchKernelExC(&config, kernel.entry, parameters.data()), "launch a kernel");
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
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<CUevent_st> link_ = make_event(device_);
  std::shared_ptr<protocol::HostStatus> host_status_ = make_host_status(device_);
  transport::CudaMemory memory_;
  cudaStream_t current_ = nullptr;  // Of the task being launched, as is the next.
  bool captured_ = false;
  // The end of the last task that ran on a caller's stream, and that stream until another waits.
  std::shared_ptr<CUevent_st> borrowed_ = make_event(device_);
  std::optional<cudaStream_t> borrowed_from_;
  std::shared_ptr<void> resources_;  // All that a kernel can touch.

  CopyPath path_;
  KernelTable kernels_{path_};
};

}  // namespace

bool available() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) == cudaSuccess) return devices > 0;
  cudaGetLastError();
  return false;
}

CUstream_st* create_stream(int priority) {
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority),
          "create a stream");
  return stream;
}

std::unique_ptr<backend::Executor> make_executor(CUstream_st* stream, bool force_vectors) {
  release_ended_leases();
  return std::make_unique<Executor>(stream, force_vectors);
}

}  // namespace shuttle::cuda_backend
