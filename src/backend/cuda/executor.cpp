#include "backend/cuda/executor.hpp"

#include <array>
#include <chrono>
#include <climits>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "backend/cuda/graph_lease.hpp"
#include "backend/cuda/launcher.hpp"
#include "backend/cuda/owned.hpp"
#include "backend/cuda/stream_order.hpp"
#include "common/failure.hpp"
#include "memory/cuda_memory.hpp"
#include "memory/pinned_memory.hpp"

namespace shuttle::cuda_backend {
namespace {

using transport::Device;
using transport::require;

std::shared_ptr<protocol::HostStatus> make_host_status(const Device& device) {
  void* memory = nullptr;  // With unified addressing, the device uses the host's address.
  require(cudaHostAlloc(&memory, sizeof(protocol::HostStatus), cudaHostAllocMapped),
          "pin host memory");
  return own(device, new (memory) protocol::HostStatus{}, cudaFreeHost);
}

/// Each executor on a GPU holds a reference to the same object, and so they can be counted.
std::shared_ptr<void> join_users_of(const Device& device) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<void>> by_ordinal;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<void> users = by_ordinal[device.ordinal()].lock();
  if (!users) by_ordinal[device.ordinal()] = users = std::make_shared<int>();
  return users;
}

class Executor final : public backend::Executor {
 public:
  Executor(CUstream_st* stream, bool force_vectors)
      : order_(device_, stream),
        memory_(device_, order_.stream()),
        launcher_(device_, force_vectors) {}

  transport::MemorySystem& memory() override { return memory_; }
  transport::MemorySystem& host_memory() override { return pinned_; }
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
    launcher_.span_nodes(*gpu_);
  }

  void hold(std::shared_ptr<void> mappings) override {
    using Both = std::array<std::shared_ptr<void>, 2>;  // The first is released last.
    resources_ = std::make_shared<Both>(Both{host_status_, std::move(mappings)});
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

  /// A block takes a whole SM and may wait for any peer, so every rank on the GPU needs its share.
  [[nodiscard]] int max_blocks(int ranks_on_same_sms) const override {
    if (sms_ < ranks_on_same_sms) {
      throw Failure(concat(ranks_on_same_sms, " ranks share a GPU with ", sms_, " SMs"),
                    "give every rank at least one SM");
    }
    return sms_ / ranks_on_same_sms;
  }

  [[nodiscard]] bool is_alone_on_gpu() const override { return users_.use_count() == 1; }

  [[nodiscard]] CUstream_st* stream() const override { return order_.stream(); }
  void share_stream() override { order_.share(); }

  [[nodiscard]] bool capturing(CUstream_st* stream) const override {
    const Device::Scope scope(device_);
    return order_.is_capturing(stream);
  }

  void run(const protocol::GroupContext& context, const backend::Task& task, const Launch& launch,
           int blocks, std::optional<bool> capturing) override {
    const Device::Scope scope(device_);
    const StreamOrder::Choice chosen = order_.begin(launch, capturing);
    if (chosen.captured) lease_to_graph(chosen.stream, resources_);
    launcher_.launch(context, task, blocks, chosen);
    order_.end(launch, chosen.stream);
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

  void write(void* to, const void* from, std::size_t bytes) override {
    const Device::Scope scope(device_);
    require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream()), "write GPU memory");
    synchronize();
  }

  /// A copy can queue behind a kernel, and is then not waited for: a stage that waits long leaves a
  /// copy of its own.
  void copy_flight_recorder(const protocol::GroupContext& context) override {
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

  Device device_;
  int sms_ = device_.attribute(cudaDevAttrMultiProcessorCount);
  std::shared_ptr<void> users_ = join_users_of(device_);
  StreamOrder order_;
  std::shared_ptr<protocol::HostStatus> host_status_ = make_host_status(device_);
  transport::CudaMemory memory_;
  transport::PinnedMemory pinned_{device_};
  std::shared_ptr<void> resources_;    // All that a kernel can touch.
  std::shared_ptr<GpuInterface> gpu_;  // Only across nodes.
  Launcher launcher_;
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
