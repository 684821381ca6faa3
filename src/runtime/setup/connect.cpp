#include "runtime/setup/connect.hpp"

#include <algorithm>
#include <cstdio>

#include "backend/cpu/executor.hpp"
#include "backend/cuda/executor.hpp"
#include "memory/peer_mapping.hpp"
#include "net/registry.hpp"
#include "runtime/setup/drain.hpp"
#include "runtime/setup/footprint.hpp"
#include "runtime/setup/nodes.hpp"

namespace shuttle::runtime {
namespace {

using transport::Bootstrap;
using transport::PortRequest;

/// All that a stage can touch or count on. The port closes first, so that peers hear of this rank's
/// end only after its last puts.
struct Resources {
  transport::PeerMapping node;
  std::optional<Watchdog> watchdog;
  std::shared_ptr<void> port;
};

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
    const bool fabric = options_.allow_mnnvl && made_.executor->memory().has_fabric();
    const int node_size = find_ranks_per_node(bootstrap_, networks[0].ranks_per_node, fabric);
    static_cast<protocol::RankTopology&>(made_.context) = {bootstrap_.rank(), bootstrap_.ranks(),
                                                           node_size, networks[0].rails};
    made_.settings = settle(settings, all, made_.context);
  }

  void map_node(const Footprint& footprint) {
    const Settings& settings = made_.settings;
    protocol::GroupContext& context = made_.context;
    transport::PeerMappingRequest request{footprint.segment_bytes, sizeof(protocol::ControlBlock),
                                          settings.heap_bytes,     options_.allow_mnnvl,
                                          settings.timeout,        context.local_ranks()};
    const auto scratch =
        protocol::round_up<std::size_t>(footprint.segment_bytes, protocol::kHeapPageBytes);
    if (settings.defer_heap) {
      request.segment_bytes = scratch + DeferredHeap::scratch_bytes(context);
      request.heap_bytes = 0;
    }
    transport::PeerMapping& node = resources_->node =
        transport::connect(bootstrap_, made_.executor->memory(), request);
    if (settings.defer_heap) {
      made_.deferred_heap = {settings.heap_bytes, options_.allow_mnnvl,
                             node.segments[context.local_rank()].data() + scratch, &node};
    }
    made_.max_blocks = made_.executor->max_blocks(settings.in_turn ? 1 : node.ranks_on_same_sms);
    made_.reserved_bytes = node.segments[context.local_rank()].bytes;
    made_.heap = node.heaps[context.local_rank()];

    context.identity = node.identity;
    context.timeout_ns = static_cast<std::uint64_t>(settings.timeout.count());
    context.warning_ns = static_cast<std::uint64_t>(settings.warning.count());
    context.window_bytes = static_cast<std::int64_t>(settings.window_bytes);
    context.staging_buffer_bytes = footprint.staging_buffer_bytes;
    context.host_status = &made_.executor->host_status();
    context.masks = settings.masks;
    context.exits_on_graph_fault = settings.exit_on_graph_fault;
    context.holds_on_fault = settings.async_errors;
    for (int local_rank = 0; local_rank < context.local_ranks(); ++local_rank) {
      context.controls[local_rank] =
          reinterpret_cast<protocol::ControlBlock*>(node.segments[local_rank].data());
    }
    set_heaps(context, node);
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
                        .host_staging = settings.network.host_staging,
                        .allow_fabric = options_.allow_mnnvl,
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
    if (bootstrap_.rank() == 0)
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
    const std::string line = concat(
        "shuttle: ", context.nodes(), " nodes of ", context.local_ranks(),
        context.local_ranks() == 1 ? " rank" : " ranks", context.rails ? " on rails" : " in a mesh",
        context.flagged_packets() ? ", with eager delivery" : "", ", over ", way, "\n");
    std::ignore = std::fputs(line.c_str(), stderr);
  }

  const Bootstrap& bootstrap_;
  const Options& options_;
  Connection made_;
  std::shared_ptr<Resources> resources_ = std::make_shared<Resources>();
};

}  // namespace

Connection connect(const Bootstrap& bootstrap, const Options& options) {
  return Connector(bootstrap, options).run();
}

}  // namespace shuttle::runtime
