#include "runtime/setup/connect.hpp"

#include <algorithm>
#include <cstdio>
#include <vector>

#include "backend/cpu/executor.hpp"
#include "backend/cuda/executor.hpp"
#include "backend/cuda/gpus.hpp"
#include "memory/peer_mapping.hpp"
#include "net/registry.hpp"
#include "runtime/setup/drain.hpp"
#include "runtime/setup/footprint.hpp"
#include "runtime/setup/node_memory.hpp"
#include "runtime/setup/nodes.hpp"

namespace shuttle::runtime {
namespace {

using transport::Bootstrap;
using transport::PortRequest;

/// These fill the link to host memory. Each further one only adds reads of signals across it.
constexpr int kHostLinkSms = 4;

/// All that a stage can touch or count on. The port closes first, so that peers hear of this rank's
/// end only after its last puts.
struct Resources {
  transport::PeerMapping node;
  std::shared_ptr<void> state;  // Unless it is in the segment.
  std::optional<Watchdog> watchdog;
  std::shared_ptr<void> port;
};

void log_once(const Bootstrap& bootstrap, const std::string& text) {
  if (bootstrap.rank() == 0)
    std::ignore = std::fputs(concat("shuttle: ", text, "\n").c_str(), stderr);
}

class Connector {
 public:
  Connector(const Bootstrap& bootstrap, const Options& options)
      : bootstrap_(bootstrap), options_(options) {}

  Connection run() {
    settle_settings();
    const Footprint footprint(made_.context, made_.settings.window_bytes,
                              made_.settings.staging_bytes);
    map_node(footprint);
    if (made_.context.spans_nodes()) open_port(footprint.rdma_layout);
    made_.watchdog = &resources_->watchdog.emplace(bootstrap_, made_.context, options_);
    made_.executor->hold(resources_);
    return std::move(made_);
  }

  /// Whether it has made one node of several hosts, unasked.
  [[nodiscard]] bool joined_hosts() const { return joined_hosts_; }

 private:
  void settle_settings() {
    Settings settings{};
    const auto all = bootstrap_.gather([&] {
      settings = resolve(options_);
      made_.executor = settings.backend == Backend::kCuda
                           ? cuda_backend::make_executor(options_.stream, settings.force_vectors)
                           : cpu::make_executor();
      if (options_.stream != nullptr && !options_.exclusive_stream) made_.executor->share_stream();
      return settings;
    });
    std::vector<NetworkSettings> networks(all.size());
    std::ranges::transform(all, networks.begin(), &Settings::network);
    expect_same_network(networks);
    nodes_ = find_nodes(bootstrap_, networks[0].ranks_per_node, [&] {
      return settings.allow_mnnvl ? cuda_backend::usable_clique() : std::nullopt;
    });
    joined_hosts_ = nodes_.span_hosts && networks[0].ranks_per_node == 0;
    static_cast<protocol::RankTopology&>(made_.context) = {bootstrap_.rank(), bootstrap_.ranks(),
                                                           nodes_.size, networks[0].rails};
    gpus_only_ = std::ranges::count(all, Backend::kCuda, &Settings::backend) == std::ssize(all);
    made_.settings = settle(settings, all, made_.context);
  }

  void map_node(const Footprint& footprint) {
    const Settings& settings = made_.settings;
    protocol::GroupContext& context = made_.context;
    transport::PeerMappingRequest request{footprint.segment_bytes, sizeof(protocol::ControlBlock),
                                          settings.heap_bytes,     nodes_.span_hosts,
                                          settings.timeout,        context.local_ranks()};
    const auto scratch =
        protocol::round_up<std::size_t>(footprint.segment_bytes, protocol::kHeapPageBytes);
    if (settings.defer_heap) {
      request.segment_bytes = scratch + DeferredHeap::scratch_bytes(context);
      request.heap_bytes = 0;
    }
    const Footprint on_host(context, settings.host_window_bytes, settings.staging_bytes);
    NodeMemory memory =
        share_node_memory(bootstrap_, made_.executor->memory(), made_.executor->host_memory(),
                          request, on_host.segment_bytes, settings.peer_access);
    transport::PeerMapping& node = resources_->node = std::move(memory.mapping);
    peer_access_ = memory.obstacle.empty();
    if (!peer_access_) {
      log_once(bootstrap_,
               "rows pass through host memory, and there is no heap: " + memory.obstacle);
    } else if (settings.backend == Backend::kCuda) {
      made_.link = nodes_.span_hosts ? NodeLink::kFabric : NodeLink::kPeer;
    }
    if (settings.defer_heap && peer_access_) {
      made_.deferred_heap = {settings.heap_bytes, nodes_.span_hosts,
                             node.segments[context.local_rank()].data() + scratch, &node};
    }
    made_.max_blocks = made_.executor->max_blocks(settings.in_turn ? 1 : node.ranks_on_same_sms);
    // A group with both back ends tests the fences, which takes many blocks that write at once.
    if (!peer_access_ && gpus_only_) made_.max_blocks = std::min(made_.max_blocks, kHostLinkSms);
    made_.reserved_bytes = node.segments[context.local_rank()].bytes;
    made_.heap = node.heaps[context.local_rank()];

    context.identity = node.identity;
    context.timeout_ns = static_cast<std::uint64_t>(settings.timeout.count());
    context.warning_ns = static_cast<std::uint64_t>(settings.warning.count());
    context.window_bytes = static_cast<std::int64_t>(peer_access_ ? settings.window_bytes
                                                                  : settings.host_window_bytes);
    context.staging_buffer_bytes = footprint.staging_buffer_bytes;
    context.host_status = &made_.executor->host_status();
    context.masks = settings.masks;
    context.exits_on_graph_fault = settings.exit_on_graph_fault;
    context.holds_on_fault = settings.async_errors;
    for (int local_rank = 0; local_rank < context.local_ranks(); ++local_rank) {
      context.controls[local_rank] =
          reinterpret_cast<protocol::ControlBlock*>(node.segments[local_rank].data());
    }
    context.own_state =
        peer_access_ ? &context.controls[context.local_rank()]->state : make_state();
    set_heaps(context, node);
  }

  /// In the back end's own memory, where its atomics work.
  protocol::State* make_state() {
    const std::vector<std::byte> zeros(sizeof(protocol::State));
    bootstrap_.run([&] {
      resources_->state = made_.executor->allocate(zeros.size());
      made_.executor->write(resources_->state.get(), zeros.data(), zeros.size());
    });
    made_.reserved_bytes += zeros.size();
    return static_cast<protocol::State*>(resources_->state.get());
  }

  PortRequest request_port(const protocol::RdmaLayout& rdma_layout) {
    if (rdma_layout.bytes() > protocol::ProxyFifo::kMaxRdmaBytes) {
      throw transport::StartupFailure(
          0, concat("its network buffers would take ", rdma_layout.bytes(),
                    " bytes, and 32 GiB is the most; ask for less staging"));
    }
    const Settings& settings = made_.settings;
    // Only low-latency calls on a mesh leave their rail, and only they can be eager.
    const bool decodes = settings.staging_bytes > 0;
    PortRequest request{.topology = made_.context,
                        .all_pairs = decodes && !settings.network.rails,
                        .rdma_bytes = static_cast<std::size_t>(rdma_layout.bytes()),
                        .signals = rdma_layout.signals(),
                        .in_order = decodes && settings.network.eager,
                        // Local peers read each other's RDMA buffers.
                        .host_staging = settings.network.host_staging || !peer_access_,
                        .allow_fabric = nodes_.span_hosts || options_.allow_mnnvl.value_or(false),
                        .nic = {},
                        .service_level = settings.network.service_level,
                        .timeout = settings.timeout,
                        .gpu = nullptr,
                        .masks = settings.masks};
    bootstrap_.run([&] {
      request.nic = nic_for(options_.network, made_.context.local_rank());
      request.gpu = made_.executor->gpu_interface();
    });
    return request;
  }

  void open_port(const protocol::RdmaLayout& rdma_layout) {
    const PortRequest request = request_port(rdma_layout);
    const auto start = [&](const transport::PortProvider& provider, const PortRequest& exact) {
      start_port(provider, exact, rdma_layout);
    };
    if (made_.settings.port == kDefaultPort) {
      made_.fallback_reason = transport::start_default_port(bootstrap_, request, start);
    } else {
      start(transport::port_providers()[made_.settings.port], request);
    }
    log(made_.port + (made_.fallback_reason.empty() ? "" : "; ") + made_.fallback_reason);
  }

  /// If it fails, another port can be started in its place.
  void start_port(const transport::PortProvider& provider, const PortRequest& request,
                  const protocol::RdmaLayout& rdma_layout) {
    bootstrap_.run([&] { made_.executor->span_nodes(provider.kernel_image); });
    const transport::Port port = transport::open_port(provider, bootstrap_, request);
    resources_->port = port.owner;

    protocol::NetworkView& view = made_.context.network_view;
    view = {.layout = rdma_layout,
            .all_pairs = request.all_pairs,
            .flagged_packets = request.in_order,
            .port = port.view};
    std::ranges::copy(port.rdma_buffers, view.rdma_buffers.begin());
    std::ranges::copy(port.signals, view.signals.begin());
    if (!port.view.has_proxy)
      bootstrap_.run([&] { check_connections(made_.context, *made_.executor); });
    made_.port = port.description;
    made_.reserved_bytes += port.bytes;
  }

  void log(const std::string& way) const {
    const protocol::GroupContext& context = made_.context;
    log_once(bootstrap_,
             concat(context.nodes(), " nodes of ", context.local_ranks(),
                    context.local_ranks() == 1 ? " rank" : " ranks",
                    context.rails ? " on rails" : " in a mesh",
                    context.flagged_packets() ? ", with eager delivery" : "", ", over ", way));
  }

  const Bootstrap& bootstrap_;
  const Options& options_;
  Connection made_;
  Nodes nodes_;
  bool joined_hosts_ = false;
  bool gpus_only_ = false;
  bool peer_access_ = true;
  std::shared_ptr<Resources> resources_ = std::make_shared<Resources>();
};

}  // namespace

Connection connect(const Bootstrap& bootstrap, const Options& options) {
  {
    Connector connector(bootstrap, options);
    try {
      return connector.run();
    } catch (const transport::PortHung&) {
      throw;
    } catch (const transport::StartupFailure& failure) {
      // NVML knows nothing of a broken IMEX, or of a port that needs each node on one host.
      if (!connector.joined_hosts()) throw;
      log_once(bootstrap, concat("each host is a node, although NVLink joins them: rank ",
                                 failure.culprit(), ": ", failure.what()));
    }
  }
  Options by_host = options;
  by_host.allow_mnnvl = false;
  return Connector(bootstrap, by_host).run();
}

}  // namespace shuttle::runtime
