// Prints the tables of docs/scale.md. Nothing runs: sizes come from the code that lays out a real
// communicator and its calls, and row counts from the odds of uniform routing.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <iostream>

#include "net/proxy/proxy.hpp"
#include "runtime/calls/low_latency_args.hpp"
#include "runtime/calls/throughput_args.hpp"
#include "runtime/setup/footprint.hpp"
#include "runtime/setup/settings.hpp"

namespace shuttle::benchmark {
namespace {

constexpr std::array kRanks{16, 32, 64, 128, 256, 512, 1024};
constexpr int kNodeSize = 8;
constexpr int kHidden = 7168;
constexpr int kTopK = 8;
constexpr int kTokens = 4096;
constexpr int kDecodeTokens = 128;
constexpr double kLinkBytesPerSecond = 400e9 / 8;

/// Rank 0's communicator, with the default window.
class Model {
 public:
  Model(int ranks, Topology topology, bool staging)
      : topology_{0, ranks, kNodeSize, topology == Topology::kRails},
        experts_(std::max(256, ranks)),
        staging_(staging),
        window_bytes_(runtime::default_window_bytes(topology_, /*decodes=*/false)),
        footprint_(topology_, window_bytes_, staging ? staging_for(ranks, topology) : 0) {
    static_cast<protocol::RankTopology&>(context_) = topology_;
    context_.window_bytes = static_cast<std::int64_t>(window_bytes_);
    context_.staging_buffer_bytes = footprint_.staging_buffer_bytes;
    context_.network_view.layout = footprint_.rdma_layout;
  }

  [[nodiscard]] double signal_bytes() const {
    return footprint_.segment_bytes - window_bytes_ +
           transport::ProxyMemory::bytes(footprint_.rdma_layout.signals());
  }
  [[nodiscard]] double window_bytes() const { return window_bytes_; }
  [[nodiscard]] double rdma_bytes() const { return footprint_.rdma_layout.bytes(); }

  [[nodiscard]] std::size_t connections() const {
    transport::PortRequest request{};
    request.topology = topology_;
    request.all_pairs = staging_ && !topology_.rails;
    return request.peers().size();
  }

  // The bytes that a rank sends to other nodes in one call.

  [[nodiscard]] double dispatch_bytes() const {
    const Scales scales{.data = unread_, .columns = kHidden / 128, .row_stride = kHidden / 128};
    const auto task = runtime::dispatch_task(
        context_, heap_, handle(),
        {unread_, kHidden, Type::kFloat8E4M3, scales, ids(), unread<float>()},
        {unread_, unread_, unread_, unread<float>()});
    return kTokens * copies(kNodeSize) * task.split.pieces * task.rdma_ring.slot_bytes;
  }

  [[nodiscard]] double combine_bytes() const {
    const auto task =
        runtime::combine_task(context_, heap_, handle(), {unread_, kHidden}, {unread_});
    return kTokens * copies(kNodeSize) * task.split.pieces * task.rdma_ring.slot_bytes;
  }

  [[nodiscard]] double low_latency_dispatch_bytes() const {
    const auto task = runtime::low_latency_task(
        context_, low_latency_handle(),
        LowLatencyDispatchInput{unread_, kHidden, Type::kBFloat16, ids(), Quantization::kPlain},
        {unread_, unread_, unread<std::int32_t>()});
    return kDecodeTokens * copies(topology_.rails ? kNodeSize : 1) * task.staging.slot_bytes();
  }

  [[nodiscard]] double low_latency_combine_bytes() const {
    const auto task = runtime::low_latency_task(
        context_, low_latency_handle(),
        LowLatencyCombineInput{.x = unread_, .hidden = kHidden, .weights = unread<float>()},
        {unread_});
    return returned_rows() * task.sent_extent;
  }

  // The puts of one low-latency call. Each rank of the other nodes gets a header.

  [[nodiscard]] int headers() const { return topology_.ranks - kNodeSize; }

  /// A rank also gets a list, unless no token goes to it.
  [[nodiscard]] double low_latency_dispatch_puts() const {
    const double lists = headers() * (1 - std::pow(1 - copies(1) / headers(), kDecodeTokens));
    return kDecodeTokens * copies(topology_.rails ? kNodeSize : 1) + lists + headers();
  }

  [[nodiscard]] double low_latency_combine_puts() const { return returned_rows() + headers(); }

 private:
  static std::size_t staging_for(int ranks, Topology topology) {
    const NetworkOptions network{.ranks_per_node = kNodeSize, .topology = topology, .eager = false};
    return staging_bytes({ranks, kDecodeTokens, kHidden, kTopK, Type::kBFloat16, network});
  }

  [[nodiscard]] double returned_rows() const {
    const double far = static_cast<double>(topology_.ranks - kNodeSize) / topology_.ranks;
    return kDecodeTokens * kTopK * far;
  }

  /// How many blocks of that many ranks, outside its own node, a token reaches on average.
  [[nodiscard]] double copies(int block) const {
    const int held = experts_ / topology_.ranks * block;
    double missed = 1;
    for (int k = 0; k < kTopK; ++k)
      missed *= static_cast<double>(experts_ - held - k) / (experts_ - k);
    const int blocks = (topology_.ranks - kNodeSize) / block;
    return blocks * (1 - missed);
  }

  template <typename T>
  [[nodiscard]] T* unread() const {
    return static_cast<T*>(unread_);
  }
  [[nodiscard]] ExpertIds ids() const { return {unread_, Type::kInt64, kTopK}; }
  [[nodiscard]] Handle handle() const { return {unread_, kTokens, experts_, kTopK}; }
  [[nodiscard]] LowLatencyHandle low_latency_handle() const {
    return {unread_, kDecodeTokens, kDecodeTokens, experts_, kTopK};
  }

  protocol::RankTopology topology_;
  int experts_;
  bool staging_;
  std::size_t window_bytes_;
  runtime::Footprint footprint_;
  alignas(kRowAlignment) protocol::GroupContext context_;
  runtime::Heap heap_{{}};
  void* unread_ = &context_;  // Stands for every array. Describing a call touches none of them.
};

double megabytes(double bytes) { return bytes / 1e6; }
double microseconds(double bytes) { return bytes / kLinkBytesPerSecond * 1e6; }

/// `row` gets a communicator without staging, and one with it on each topology.
template <typename Row>
void print_table(std::initializer_list<const char*> columns, Row row) {
  std::printf("| Ranks |");
  for (const char* column : columns) std::printf(" %s |", column);
  std::printf("\n|--:|");
  for (std::size_t i = 0; i < columns.size(); ++i) std::printf("--:|");
  for (const int ranks : kRanks) {
    std::printf("\n| %d |", ranks);
    row(Model(ranks, Topology::kMesh, false), Model(ranks, Topology::kMesh, true),
        Model(ranks, Topology::kRails, true));
  }
  std::printf("\n");
}

void print_tables() {
  using Case = const Model&;
  print_table(
      {"Signals", "Window", "RDMA buffer", "RDMA buffer with staging, mesh",
       "RDMA buffer with staging, rails"},
      [](Case plain, Case mesh, Case rails) {
        for (const double bytes : {plain.signal_bytes(), plain.window_bytes(), plain.rdma_bytes(),
                                   mesh.rdma_bytes(), rails.rdma_bytes()}) {
          std::printf(" %.1f |", megabytes(bytes));
        }
      });
  std::printf("\n");
  print_table({"Without staging", "With staging, mesh", "With staging, rails"},
              [](Case plain, Case mesh, Case rails) {
                for (const Model* one : {&plain, &mesh, &rails})
                  std::printf(" %zu |", one->connections());
              });
  std::printf("\n");
  print_table(
      {"Dispatch", "Combine", "Low-latency dispatch, mesh", "Low-latency dispatch, rails",
       "Low-latency combine"},
      [](Case plain, Case mesh, Case rails) {
        for (const double bytes :
             {plain.dispatch_bytes(), plain.combine_bytes(), mesh.low_latency_dispatch_bytes(),
              rails.low_latency_dispatch_bytes(), rails.low_latency_combine_bytes()}) {
          std::printf(" %.0f |", microseconds(bytes));
        }
      });
  std::printf("\n");
  print_table({"Ordered, any call", "Unordered dispatch, mesh", "Unordered dispatch, rails",
               "Unordered combine"},
              [](Case /*plain*/, Case mesh, Case rails) {
                std::printf(" %d | %.0f | %.0f | %.0f |", mesh.headers(),
                            mesh.low_latency_dispatch_puts(), rails.low_latency_dispatch_puts(),
                            mesh.low_latency_combine_puts());
              });
}

}  // namespace
}  // namespace shuttle::benchmark

int main() try {
  shuttle::benchmark::print_tables();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
