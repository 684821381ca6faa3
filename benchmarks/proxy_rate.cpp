// How many commands a second pass from a kernel, through the proxy, to a carrier that discards
// them. On the CPU back end a thread takes the kernel's place.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <iterator>
#include <memory>
#include <vector>

#include "backend/cpu/executor.hpp"
#include "backend/cpu/threads.hpp"
#include "backend/cuda/executor.hpp"
#include "commands.hpp"
#include "net/proxy/proxy.hpp"
#include "support.hpp"

namespace shuttle::benchmark {
namespace {

#ifdef SHUTTLE_BENCHMARKS_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

/// It does not depend on the order of the writes.
struct Tally {
  std::uint64_t count = 0;
  std::uint64_t checksum = 0;

  void add(const protocol::Put& put) {
    std::uint64_t hash = put.signal_op.bits;
    for (const std::int64_t field :
         {std::int64_t{put.peer}, std::int64_t{put.bytes}, put.from, put.to}) {
      hash = (hash + field) * 0x9e37'79b9'7f4a'7c15;
      hash ^= hash >> 32U;
    }
    ++count;
    checksum += hash;
  }
  bool operator==(const Tally&) const = default;
};

class Discarder final : public transport::Carrier {
 public:
  explicit Discarder(Tally& tally) : tally_(tally) {}

  bool start(const protocol::Put& put, std::uint64_t id, bool /*more*/) override {
    if (put.bytes > 0) tally_.add(put);  // The proxy's connect check has none.
    started_.push_back(id);
    return true;
  }

  void progress(Events& events) override {
    events.delivered.insert(events.delivered.end(), started_.begin(), started_.end());
    started_.clear();
  }

 private:
  Tally& tally_;
  std::vector<std::uint64_t> started_;
};

int threads_in_process() {
  return static_cast<int>(
      std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}));
}

/// Rank 0 of a group whose other ranks exist only as the targets of its writes.
class Sender {
 public:
  explicit Sender(bool on_gpu)
      : on_gpu_(on_gpu),
        executor_(on_gpu ? cuda_backend::make_executor(nullptr, false) : cpu::make_executor()),
        control_(executor_->allocate(2 * sizeof(protocol::ControlBlock))) {
    static_cast<protocol::RankTopology&>(context_) = {
        .rank = 0, .ranks = 1 + kPeers, .node_size = 1};
    context_.timeout_ns = std::chrono::nanoseconds(kTimeout).count();
    void* start = control_.get();
    std::size_t room = 2 * sizeof(protocol::ControlBlock);
    std::align(alignof(protocol::ControlBlock), sizeof(protocol::ControlBlock), start, room);
    context_.controls[0] = static_cast<protocol::ControlBlock*>(start);
    context_.own_state = &context_.controls[0]->state;
    if (!on_gpu) {
      std::construct_at(context_.controls[0]);
    } else if constexpr (kHasCuda) {
      clear_on_gpu(context_.controls[0]);
    }
    open_port();
  }

  [[nodiscard]] int proxy_threads() const { return proxy_threads_; }

  /// The seconds from the launch until the carrier has had every command.
  double send(int tokens, int blocks) {
    for (int token = 0; token < tokens; ++token) {
      for (int peer = 0; peer < kPeers; ++peer) issued_.add(put_of(token, peer));
    }
    const auto start = Clock::now();
    if (!on_gpu_) {
      cpu::run_on_threads(blocks, [&](cpu::Thread thread) { issue(thread, context_, tokens); });
    } else if constexpr (kHasCuda) {
      issue_on_gpu(context_, tokens, blocks);
    }
    while (!port_.view.fifo().delivered.reached(issued_.count)) {
      if (Clock::now() > start + kTimeout) throw std::runtime_error("the proxy timed out");
      std::this_thread::yield();
    }
    const double seconds = seconds_since(start);
    if (discarded_ != issued_) throw std::runtime_error("the carrier got the wrong writes");
    return seconds;
  }

 private:
  void open_port() {
    RankThreads alone(1);
    const AllGather all_gather = alone.all_gather(0);
    const transport::Bootstrap bootstrap(0, 1, all_gather);
    transport::PortRequest request{};
    request.topology = context_;
    request.signals = 2;
    request.timeout = kTimeout;
    request.gpu = executor_->gpu_interface();
    transport::ProxyParts parts{};
    parts.carrier = std::make_unique<Discarder>(discarded_);
    parts.rdma_buffers = share_host_memory(bootstrap, request, protocol::kPacketBytes, 1);
    parts.proxy_memory =
        share_host_memory(bootstrap, request, transport::ProxyMemory::bytes(request.signals), 1);

    const int before = threads_in_process();
    port_ = open_proxied(bootstrap, request, std::move(parts));
    proxy_threads_ = threads_in_process() - before;
    context_.network_view.port = port_.view;
  }

  alignas(128) Tally discarded_;  // The proxy's thread writes it, and `delivered` covers that.
  alignas(128) Tally issued_;
  bool on_gpu_;
  int proxy_threads_ = 0;
  std::unique_ptr<backend::Executor> executor_;
  std::shared_ptr<void> control_;
  protocol::GroupContext context_;
  transport::Port port_;
};

void run(int argc, char** argv) {
  int tokens = 1 << 17;
  int sms = 0;
  int repeats = 5;
  parse_flags(argc, argv, {{"--tokens", &tokens}, {"--sms", &sms}, {"--repeats", &repeats}});
  const bool on_gpu = default_backend() == Backend::kCuda;
  std::vector<int> choices = on_gpu ? std::vector{2, 8, 32, 128} : std::vector{1};
  if (sms > 0) choices = {sms};

  Sender sender(on_gpu);
  const double commands = static_cast<double>(tokens) * kPeers;
  std::printf("%.0f writes of %d bytes to %d peers, issued by %s\n\n", commands, kTokenBytes,
              kPeers, on_gpu ? "a kernel" : "the CPU, not by a GPU");
  std::printf("%8s %14s %20s %16s\n", on_gpu ? "SMs" : "Threads", "Proxy threads",
              "Million commands/s", "Worth, in Gb/s");
  for (const int blocks : choices) {
    sender.send(tokens, blocks);
    std::vector<double> samples(repeats);
    for (double& sample : samples) sample = sender.send(tokens, blocks);
    const double rate = commands / median(samples);
    std::printf("%8d %14d %20.2f %16.0f\n", blocks, sender.proxy_threads(), rate / 1e6,
                rate * kTokenBytes * 8 / 1e9);
    std::ignore = std::fflush(stdout);
  }
  std::puts("\nRates are medians. The carrier's count and checksum were verified.");
}

}  // namespace
}  // namespace shuttle::benchmark

int main(int argc, char** argv) try {
  shuttle::benchmark::run(argc, argv);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
