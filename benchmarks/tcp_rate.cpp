// Throughput dispatch and combine over libfabric's tcp provider on loopback, beside plain writes
// between the same ranks. The ranks are threads, on the default back end.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "plain_writer.hpp"
#include "shuttle/communicator.hpp"
#include "support.hpp"

#ifdef SHUTTLE_BENCHMARKS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace shuttle::benchmark {
namespace {

constexpr int kExperts = 256;
constexpr int kTopK = 8;

struct Setup {
  int nodes = 2;
  int ranks_per_node = 1;
  int tokens = 4096;
  int hidden = 7168;
  int sms = 0;
  int repeats = 7;

  [[nodiscard]] int ranks() const { return nodes * ranks_per_node; }
};

using Rows = std::vector<std::uint16_t>;  // bfloat16

/// Any rank can build any other's, and so knows what it must receive.
struct Batch {
  Batch(const Setup& setup, int of_rank) : rank(of_rank), hidden(setup.hidden) {
    std::mt19937 random(rank);
    std::vector<std::int32_t> experts(kExperts);
    std::iota(experts.begin(), experts.end(), 0);
    for (int token = 0; token < setup.tokens; ++token) {
      std::ranges::sample(experts, std::back_inserter(ids), kTopK, random);
      auto& ranks = targets.emplace_back();
      for (const int id : std::span(ids).last(kTopK)) ranks.insert(id * setup.ranks() / kExperts);
    }
  }

  /// Appends a multiple of a token. Its values are small integers, so every sum is exact.
  void append(Rows& rows, int token, std::size_t factor = 1) const {
    std::minstd_rand random(1 + token * kMaxRanks + rank);
    for (int channel = 0; channel < hidden; ++channel) {
      const auto value = static_cast<float>((1 + random() % 16) * factor);
      rows.push_back(std::bit_cast<std::uint32_t>(value) >> 16U);
    }
  }

  int rank;
  int hidden;
  std::vector<std::int32_t> ids;
  std::vector<std::set<int>> targets;  // Each token's ranks.
};

struct Tensors {
  Tensors(const Setup& setup, const Batch& batch) {
    for (int token = 0; token < setup.tokens; ++token) {
      batch.append(tokens, token);
      batch.append(combined, token, batch.targets[token].size());
    }
    for (int source = 0; source < setup.ranks(); ++source) {
      const Batch theirs(setup, source);
      for (int token = 0; token < setup.tokens; ++token) {
        if (theirs.targets[token].contains(batch.rank)) theirs.append(dispatched, token);
      }
    }
  }

  Rows tokens;
  Rows dispatched;
  Rows combined;
};

template <typename T>
std::size_t bytes_of(const std::vector<T>& values) {
  return values.size() * sizeof(T);
}

void copy([[maybe_unused]] const Communicator& communicator, void* to, const void* from,
          std::size_t bytes) {
#ifdef SHUTTLE_BENCHMARKS_CUDA
  if (communicator.backend() == Backend::kCuda) {
    cudaError_t status = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, communicator.stream());
    if (status == cudaSuccess) status = cudaStreamSynchronize(communicator.stream());
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
    return;
  }
#endif
  std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
}

template <typename T>
std::shared_ptr<void> upload(Communicator& communicator, const std::vector<T>& values) {
  auto memory = communicator.allocate(bytes_of(values));
  copy(communicator, memory.get(), values.data(), bytes_of(values));
  return memory;
}

struct Result {
  const char* name;
  double bytes;  // On the wire, from all ranks.
  double seconds;
};

class Rank {
 public:
  Rank(const Setup& setup, RankThreads& group, int rank)
      : setup_(setup), group_(group), rank_(rank) {}

  [[nodiscard]] std::vector<Result> measure_shuttle() const {
    const Batch batch(setup_, rank_);
    const Tensors tensors(setup_, batch);
    Communicator communicator(
        rank_, setup_.ranks(), group_.all_gather(rank_),
        {.heap_bytes = 2 * bytes_of(tensors.tokens) + bytes_of(tensors.dispatched) + (16U << 20U),
         .timeout_seconds = kTimeout.count(),
         .network = {.ranks_per_node = setup_.ranks_per_node,
                     .network = Network::kLibfabric,
                     .host_staging = true}});
    const Launch launch{.stream = communicator.stream(), .sms = setup_.sms};
    const auto x = upload(communicator, tensors.tokens);
    const auto ids = upload(communicator, batch.ids);
    const Routing routing{.tokens = setup_.tokens,
                          .experts = kExperts,
                          .ids = ExpertIds{ids.get(), Type::kInt32, kTopK}};
    const auto handle_memory = communicator.allocate(communicator.handle_bytes(routing));
    const auto rows = communicator.allocate(bytes_of(tensors.dispatched));
    const auto sums = communicator.allocate(bytes_of(tensors.combined));

    Handle handle;
    const auto dispatch = [&] {
      handle = communicator.plan(routing, handle_memory.get(), launch);
      if (handle.rows * setup_.hidden != std::ssize(tensors.dispatched)) {
        throw std::runtime_error("the plan has the wrong number of rows");
      }
      communicator.dispatch(handle, {.x = x.get(), .hidden = setup_.hidden}, {.x = rows.get()},
                            launch);
    };
    const auto combine = [&] {
      communicator.combine(handle, {.x = rows.get(), .hidden = setup_.hidden}, {.x = sums.get()},
                           launch);
    };
    return {measure("plan and dispatch", communicator, dispatch, rows.get(), tensors.dispatched),
            measure("combine", communicator, combine, sums.get(), tensors.combined)};
  }

  /// Along the rails, as the throughput mode writes, and about `bytes` from all ranks.
  [[nodiscard]] Result measure_plain(double bytes) const {
    std::vector<int> peers;
    for (int step = 1; step < setup_.nodes; ++step) {
      peers.push_back((rank_ + step * setup_.ranks_per_node) % setup_.ranks());
    }
    PlainWriter writer(group_, rank_, peers);
    const double bytes_per_turn = PlainWriter::kWriteBytes * peers.size() * setup_.ranks();
    const int count = static_cast<int>(bytes / bytes_per_turn) + 1;
    writer.write(count);  // It also connects.
    const double seconds = time([&] { writer.write(count); });
    writer.verify(count);
    if (rank_ == 0) std::printf("libfabric's provider is %s\n\n", writer.provider().c_str());
    return {"plain 1 MiB writes", count * bytes_per_turn, seconds};
  }

 private:
  Result measure(const char* name, Communicator& communicator, const std::function<void()>& call,
                 void* output, const Rows& expected) const {
    const std::uint64_t before = communicator.bytes_between_nodes();
    group_.barrier();
    call();
    const auto sent = group_.gather(rank_, communicator.bytes_between_nodes() - before);

    Rows found(expected.size());  // Zeros, so that only the timed calls can pass.
    copy(communicator, output, found.data(), bytes_of(found));
    const double seconds = time([&] { call(), communicator.synchronize(); });
    copy(communicator, found.data(), output, bytes_of(found));
    if (found != expected) throw std::runtime_error(std::string(name) + " gave a wrong result");
    group_.barrier();
    return {name, std::accumulate(sent.begin(), sent.end(), 0.0), seconds};
  }

  [[nodiscard]] double time(const std::function<void()>& work) const {
    std::vector<double> samples(setup_.repeats);
    for (double& sample : samples) sample = group_.time(rank_, work);
    return median(samples);
  }

  const Setup& setup_;
  RankThreads& group_;
  int rank_;
};

void print(const std::vector<Result>& results) {
  const double plain_rate = results.back().bytes / results.back().seconds;
  std::printf("%-20s %14s %10s %8s %9s\n", "", "MB on the wire", "Time, ms", "GB/s", "Of plain");
  for (const auto& [name, bytes, seconds] : results) {
    std::printf("%-20s %14.1f %10.2f %8.2f %8.0f%%\n", name, bytes / 1e6, seconds * 1e3,
                bytes / seconds / 1e9, 100 * bytes / seconds / plain_rate);
  }
  std::puts("\nBytes are those of all ranks, and times are medians. Every result was verified.");
}

void run(int argc, char** argv) {
  Setup setup;
  parse_flags(argc, argv,
              {{"--nodes", &setup.nodes},
               {"--ranks-per-node", &setup.ranks_per_node},
               {"--tokens", &setup.tokens},
               {"--hidden", &setup.hidden},
               {"--sms", &setup.sms},
               {"--repeats", &setup.repeats}});
  if (setup.nodes < 2) throw std::invalid_argument("one node has no network; raise --nodes");
  // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread yet.
  setenv("FI_PROVIDER", "tcp", 1);
  setenv("FI_TCP_IFACE", "lo", 1);
  // Without these, one rank's waiting kernel can hold up the kernel that it waits for.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  // NOLINTEND(concurrency-mt-unsafe)

  std::printf("%d ranks as %d nodes on the %s, %u cores; %d BF16 tokens each, hidden %d\n",
              setup.ranks(), setup.nodes, default_backend() == Backend::kCuda ? "GPU" : "CPU",
              std::thread::hardware_concurrency(), setup.tokens, setup.hidden);
  RankThreads group(setup.ranks());
  group.run([&](int index) {
    const Rank rank(setup, group, index);
    std::vector<Result> results = rank.measure_shuttle();
    results.push_back(rank.measure_plain(results.front().bytes));
    if (index == 0) print(results);
  });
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
