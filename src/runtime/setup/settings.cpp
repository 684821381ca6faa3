#include "runtime/setup/settings.hpp"

#include <algorithm>
#include <functional>
#include <string>

#include "backend/cuda/executor.hpp"
#include "bootstrap/bootstrap.hpp"
#include "common/environment.hpp"
#include "common/failure.hpp"
#include "net/registry.hpp"

namespace shuttle::runtime {
namespace {

constexpr double kDefaultTimeoutSeconds = 1800;  // A healthy rank may compile for minutes.
constexpr double kMaskingTimeoutSeconds = 100;
constexpr double kLongestSeconds = 1e9;  // Still fits 64 bits of nanoseconds.
constexpr std::size_t kDefaultHeapBytes = std::size_t{1} << 30U;
constexpr std::size_t kMaxHeapBytes = std::size_t{1} << 48U;
constexpr std::size_t kPageBytes = 4096;
constexpr std::size_t kMinWindowBytes = std::size_t{4} << 20U;
constexpr std::size_t kDefaultWindowBytes = std::size_t{32} << 20U;
// A ring's first lap only leaves a GPU and its last only enters one, so each of those leaves half
// of the link to host memory idle. Smaller rings shorten them.
constexpr std::size_t kHostWindowBytes = std::size_t{8} << 20U;
constexpr std::size_t kMinRingBytes = std::size_t{32} << 10U;  // The largest slot, for each rank.
constexpr const char* kPassTheSame = "pass the same on every rank";
constexpr std::size_t kMaxWindowBytes = std::size_t{1} << 30U;

std::chrono::nanoseconds duration(const char* name, double seconds) {
  if (!(seconds > 0)) throw Failure(concat(name, " is ", seconds, " seconds"), "make it positive");
  const std::chrono::duration<double> limited(std::min(seconds, kLongestSeconds));
  return std::chrono::ceil<std::chrono::nanoseconds>(limited);
}

std::size_t heap_bytes(const Options& options) {
  const std::size_t bytes =
      options.heap_bytes ? *options.heap_bytes : heap_bytes_from_environment();
  if (bytes > kMaxHeapBytes) {
    throw Failure(concat("cannot allocate a heap of ", bytes, " bytes"), "ask for a smaller heap");
  }
  return bytes;
}

bool on_unless_turned_off(std::optional<bool> option, const char* name) {
  return option ? *option : flag_variable(name, /*otherwise=*/true);
}

bool allows_peer_access(const Options& options) {
  return on_unless_turned_off(options.peer_access, "SHUTTLE_PEER_ACCESS");
}

int port_index(std::optional<Network> option) {
  const std::span<const std::string_view> networks = transport::network_names();
  std::string offered;
  for (const std::string_view name : networks)
    offered += concat(offered.empty() ? "" : " or ", name);
  std::vector<std::string_view> names;
  for (const transport::PortProvider& provider : transport::port_providers()) {
    if (option && provider.network == option) return static_cast<int>(names.size());
    names.emplace_back(provider.name);
  }
  if (option) throw Failure(concat("network is ", static_cast<int>(*option)), "choose " + offered);
  return choice_variable("SHUTTLE_NETWORK", names, offered).value_or(kDefaultPort);
}

template <typename One, typename Field>
void expect_same(const std::vector<One>& all, const char* name, const char* remedy, Field field) {
  for (int rank = 1; rank < std::ssize(all); ++rank) {
    if (field(all[rank]) == field(all[0])) continue;
    throw transport::StartupFailure(
        rank, concat("its ", name, " is ", field(all[rank]), " but that of rank 0 is ",
                     field(all[0]), "; ", remedy));
  }
}

void expect_maskable(const Settings& settings, const protocol::RankTopology& topology) {
  const char* obstacle = nullptr;
  if (topology.on_rails()) {
    obstacle =
        "masks (enable_shrink) do not work on rails, where a lost rank cuts its local peers off "
        "from its whole rail; set SHUTTLE_TOPOLOGY=mesh, or go without masks";
  } else if (topology.spans_nodes() && settings.network.eager) {
    obstacle =
        "masks (enable_shrink) do not work with eager delivery, which uses rows before all have "
        "come; unset SHUTTLE_EAGER, or go without masks";
  } else if (!topology.spans_nodes() &&
             settings.staging_bytes / protocol::kStagingBuffers > INT32_MAX) {
    obstacle =
        "with masks (enable_shrink) the staging of one node must be under 8 GiB; ask for less";
  }
  if (obstacle != nullptr) throw transport::StartupFailure(0, obstacle);
}

}  // namespace

bool Settings::valid() const {
  const bool window_fits = window_bytes >= kMinWindowBytes && window_bytes <= kMaxWindowBytes &&
                           window_bytes % kPageBytes == 0;
  return backend <= Backend::kCuda && (window_bytes == 0 || window_fits) &&
         staging_bytes <= kMaxHeapBytes && transport::are_flags(masks, defer_heap, peer_access) &&
         network.valid() && port >= kDefaultPort && port < std::ssize(transport::port_providers());
}

Backend backend_from_environment() {
  const auto choice = choice_variable("SHUTTLE_BACKEND", {"cpu", "cuda"}, "cpu or cuda");
  return (choice ? choice == 1 : cuda_backend::available()) ? Backend::kCuda : Backend::kCpu;
}

bool allows_mnnvl(const Options& options) {
  // Masks could not survive the loss of a host whose memory this rank has imported.
  return (options.allow_mnnvl ? *options.allow_mnnvl
                              : flag_variable("SHUTTLE_ALLOW_MNNVL", !options.masks)) &&
         allows_peer_access(options) &&
         (options.backend ? *options.backend : backend_from_environment()) == Backend::kCuda;
}

std::size_t heap_bytes_from_environment() {
  return bytes_variable("SHUTTLE_HEAP_BYTES").value_or(kDefaultHeapBytes);
}

double timeout_from_environment(bool masks) {
  return seconds_variable("SHUTTLE_TIMEOUT")
      .value_or(masks ? kMaskingTimeoutSeconds : kDefaultTimeoutSeconds);
}

std::size_t default_window_bytes(const protocol::RankTopology& topology, bool decodes) {
  if (decodes) return std::max(kMinWindowBytes, topology.ranks * kMinRingBytes);
  // Warps that also relay take longer to come back to a ring, so it must hold more.
  return topology.spans_nodes() ? 4 * kDefaultWindowBytes : kDefaultWindowBytes;
}

void expect_same_network(const std::vector<NetworkSettings>& all) {
  using One = NetworkSettings;
  expect_same(all, "ranks_per_node (SHUTTLE_RANKS_PER_NODE)", kPassTheSame, [](const One& one) {
    return one.ranks_per_node == 0 ? "unset" : std::to_string(one.ranks_per_node);
  });
  expect_same(all, "topology (SHUTTLE_TOPOLOGY)", kPassTheSame,
              [](const One& one) { return std::string(one.rails ? "rails" : "mesh"); });
  expect_same(all, "eager (SHUTTLE_EAGER)", kPassTheSame, std::mem_fn(&One::eager));
  expect_same(all, "host_staging (SHUTTLE_HOST_STAGING)", kPassTheSame,
              std::mem_fn(&One::host_staging));
}

Settings resolve(const Options& options) {
  const std::size_t window = options.window_bytes.value_or(kDefaultWindowBytes);
  if (window < kMinWindowBytes || window > kMaxWindowBytes) {
    throw Failure(concat("window_bytes is ", window), "choose from 4 MiB to 1 GiB");
  }
  if (options.staging_bytes > kMaxHeapBytes) {
    throw Failure(concat("cannot allocate ", options.staging_bytes, " bytes of staging"),
                  "ask for less");
  }
  const double timeout =
      options.timeout_seconds ? *options.timeout_seconds : timeout_from_environment(options.masks);
  const Backend backend = options.backend ? *options.backend : backend_from_environment();
  return {.backend = backend,
          .heap_bytes = heap_bytes(options),
          // The staging follows the window, and must be aligned.
          .window_bytes = options.window_bytes.value_or(0) / kPageBytes * kPageBytes,
          .host_window_bytes = 0,
          .staging_bytes = options.staging_bytes,
          .timeout = duration("the timeout (SHUTTLE_TIMEOUT)", timeout),
          .warning = duration("warning_seconds", options.warning_seconds),
          .masks = options.masks,
          .defer_heap = options.defer_heap,
          .peer_access = allows_peer_access(options),
          .allow_mnnvl = allows_mnnvl(options),
          .exit_on_graph_fault =
              on_unless_turned_off(options.exit_on_graph_fault, "SHUTTLE_EXIT_ON_GRAPH_FAULT"),
          .async_errors = on_unless_turned_off(options.async_errors, "SHUTTLE_ASYNC_ERRORS") &&
                          options.on_fault && backend == Backend::kCuda,
          .force_vectors = flag_variable("SHUTTLE_VECTOR_COPY"),
          .in_turn = flag_variable("SHUTTLE_IN_TURN"),
          .network = resolve(options.network),
          .port = port_index(options.network.network)};
}

Settings settle(Settings own, std::vector<Settings> all, const protocol::RankTopology& topology) {
  // A group with staging and no heap is there to decode, and hardly uses the window.
  const bool decodes = std::ranges::all_of(
      all, [](const Settings& one) { return one.staging_bytes > 0 && one.heap_bytes == 0; });
  const int ranks = topology.ranks;
  const bool window_given =
      std::ranges::any_of(all, [](const Settings& one) { return one.window_bytes > 0; });
  for (Settings& one : all) {
    if (one.window_bytes == 0) one.window_bytes = default_window_bytes(topology, decodes);
  }
  expect_same(all, "network (SHUTTLE_NETWORK)", kPassTheSame, [](const Settings& one) {
    return std::string(one.port == kDefaultPort ? "the default"
                                                : transport::port_providers()[one.port].name);
  });
  // A CPU rank among GPUs is most often one that has not found its own, so all must ask for that.
  if (std::ranges::any_of(all, &Settings::peer_access)) {
    expect_same(all, "back end", "give every rank a GPU, or set SHUTTLE_BACKEND",
                [](const Settings& one) {
                  return std::string(one.backend == Backend::kCuda ? "cuda" : "cpu");
                });
  }
  expect_same(all, "staging_bytes (num_rdma_bytes)", kPassTheSame,
              std::mem_fn(&Settings::staging_bytes));
  expect_same(all, "window_bytes", kPassTheSame, std::mem_fn(&Settings::window_bytes));
  if (all[0].window_bytes < ranks * kMinRingBytes) {
    throw transport::StartupFailure(0, concat("window_bytes is ", all[0].window_bytes, "; give ",
                                              ranks, " ranks at least ", ranks * kMinRingBytes));
  }
  expect_same(all, "masks (enable_shrink)", kPassTheSame, std::mem_fn(&Settings::masks));
  if (all[0].masks) expect_maskable(all[0], topology);
  own.window_bytes = all[0].window_bytes;
  own.host_window_bytes = window_given || topology.spans_nodes()
                              ? own.window_bytes
                              : std::min(own.window_bytes, kHostWindowBytes);
  own.peer_access = std::ranges::all_of(all, &Settings::peer_access);
  own.defer_heap = std::ranges::all_of(all, &Settings::defer_heap) &&
                   std::ranges::any_of(all, [](const Settings& one) { return one.heap_bytes > 0; });
  return own;
}

}  // namespace shuttle::runtime
