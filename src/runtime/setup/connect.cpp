#include "runtime/setup/connect.hpp"

#include <algorithm>
#include <cstdio>
#include <functional>

#include "backend/cpu/executor.hpp"
#include "backend/cuda/executor.hpp"
#include "memory/peer_mapping.hpp"
#include "net/nics.hpp"
#include "net/ports.hpp"
#include "runtime/setup/drain.hpp"
#include "runtime/setup/footprint.hpp"
#include "runtime/setup/nodes.hpp"

namespace shuttle::runtime {
namespace {

using transport::PortRequest;
using transport::Rounds;

/// All that a stage can touch or count on. The port closes first, so that peers hear of this rank's
/// end only after its last writes.
struct Resources {
  transport::Domain node;
  std::optional<Watchdog> watchdog;
  std::shared_ptr<void> port;
};

struct PortChoice {
  PortKind kind;
  std::string aside;  // For the log.
};

bool has_infiniband_or_roce() {
  return std::ranges::any_of(transport::rdma_nics(), [](const transport::Nic& nic) {
    return nic.kind == transport::Nic::Kind::kInfiniBand || nic.kind == transport::Nic::Kind::kRoce;
  });
}

PortChoice choose_port(const Rounds& rounds, const PortRequest& request, PortKind asked) {
  if (asked != PortKind::kDefault) return {asked, ""};
  const auto suited = rounds.gather([&] {
    return request.accelerator && !request.host_staging && has_infiniband_or_roce() ? 1 : 0;
  });
  if (!std::ranges::all_of(suited, std::identity())) return {PortKind::kLibfabric, ""};
  const auto obstacle = transport::nvshmem_obstacle(rounds, request);
  if (!obstacle) return {PortKind::kNvshmem, ""};
  return {PortKind::kLibfabric, "not NVSHMEM: " + *obstacle};
}

class Connector {
 public:
  Connector(const Rounds& rounds, const Options& options) : rounds_(rounds), options_(options) {}

  Connection run() {
    settle_settings();
    const Footprint footprint(made_.context, made_.settings.window_bytes,
                              made_.settings.staging_bytes);
    map_node(footprint);
    if (made_.context.spans_nodes()) open_port(footprint.dock);
    made_.watchdog = &resources_->watchdog.emplace(rounds_, made_.context, options_);
    made_.executor->hold(resources_);
    return std::move(made_);
  }

 private:
  void settle_settings() {
    Settings settings{};
    const auto all = rounds_.gather([&] {
      settings = resolve(options_);
      made_.executor = settings.backend == Backend::kCuda
                           ? gpu::make_executor(options_.stream, settings.force_vectors)
                           : cpu::make_executor();
      return settings;
    });
    std::vector<NetworkSettings> networks(all.size());
    std::ranges::transform(all, networks.begin(), &Settings::network);
    expect_same_network(networks);
    const bool fabric = options_.allow_mnnvl && made_.executor->memory().has_fabric();
    const int node_size = find_ranks_per_node(rounds_, networks[0].ranks_per_node, fabric);
    static_cast<protocol::Geometry&>(made_.context) = {rounds_.rank(), rounds_.ranks(), node_size,
                                                       networks[0].rails};
    made_.settings = settle(settings, all, made_.context);
  }

  void map_node(const Footprint& footprint) {
    const Settings& settings = made_.settings;
    protocol::NodeContext& context = made_.context;
    const transport::Domain& node = resources_->node =
        transport::connect(rounds_, made_.executor->memory(),
                           {footprint.segment_bytes, sizeof(protocol::Control), settings.heap_bytes,
                            options_.allow_mnnvl, settings.timeout, context.neighbours()});
    made_.most_blocks = made_.executor->most_blocks(settings.in_turn ? 1 : node.ranks_on_device);
    made_.reserved_bytes = node.segments[context.place()].bytes;
    made_.heap = node.heaps[context.place()];

    context.identity = node.identity;
    context.timeout_ns = static_cast<std::uint64_t>(settings.timeout.count());
    context.warning_ns = static_cast<std::uint64_t>(settings.warning.count());
    context.window_bytes = static_cast<std::int64_t>(settings.window_bytes);
    context.area_bytes = footprint.area_bytes;
    context.mailbox = &made_.executor->mailbox();
    context.masks = settings.masks;
    context.exits_on_graph_fault = settings.exit_on_graph_fault;
    context.holds_on_fault = settings.async_errors;
    for (int place = 0; place < context.neighbours(); ++place) {
      context.controls[place] = reinterpret_cast<protocol::Control*>(node.segments[place].data());
      context.heaps[place] = node.heaps[place].data();
      context.heap_pages[place] = static_cast<std::uint32_t>(std::min<std::size_t>(
          protocol::ceil_div<std::size_t>(node.heaps[place].bytes, protocol::kHeapPageBytes),
          UINT32_MAX));
    }
  }

  PortRequest request_port(const protocol::DockLayout& dock) {
    if (dock.bytes() > protocol::Queue::kMostDockBytes) {
      throw transport::StartupFailure(
          0, concat("its network buffers would take ", dock.bytes(),
                    " bytes, and 32 GiB is the most; ask for less staging"));
    }
    const Settings& settings = made_.settings;
    // Only low-latency calls on a mesh leave their rail, and only they can be eager.
    const bool decodes = settings.staging_bytes > 0;
    PortRequest request{.geometry = made_.context,
                        .all_pairs = decodes && !settings.network.rails,
                        .dock_bytes = static_cast<std::size_t>(dock.bytes()),
                        .bells = dock.bells(),
                        .in_order = decodes && settings.network.eager,
                        .host_staging = settings.network.host_staging,
                        .allow_fabric = options_.allow_mnnvl,
                        .nic = {},
                        .service_level = settings.network.service_level,
                        .timeout = settings.timeout,
                        .accelerator = nullptr};
    rounds_.run([&] {
      request.nic = nic_for(options_.network, made_.context.place());
      request.accelerator = made_.executor->span_nodes();
    });
    return request;
  }

  void open_port(const protocol::DockLayout& dock) {
    const PortRequest request = request_port(dock);
    const PortChoice choice = choose_port(rounds_, request, made_.settings.network.port);
    const transport::Port port =
        choice.kind == PortKind::kWire
            ? transport::open_wire(rounds_, request, made_.settings.network.wire)
        : choice.kind == PortKind::kNvshmem ? transport::open_nvshmem(rounds_, request)
                                            : transport::open_libfabric(rounds_, request);
    resources_->port = port.owner;
    made_.reserved_bytes += port.bytes;

    protocol::NetworkView& view = made_.context.network_view;
    view = {.layout = dock,
            .all_pairs = request.all_pairs,
            .eager = request.in_order,
            .queue = port.queue,
            .direct = port.direct};
    std::ranges::copy(port.docks, view.docks.begin());
    std::ranges::copy(port.bells, view.bells.begin());
    if (port.queue == nullptr) rounds_.run([&] { check_routes(made_.context, *made_.executor); });
    made_.port = port.description;
    made_.aside = choice.aside;
    if (rounds_.rank() == 0) log(made_.port + (made_.aside.empty() ? "" : "; ") + made_.aside);
  }

  void log(const std::string& way) const {
    const protocol::Context& context = made_.context;
    const std::string line = concat(
        "shuttle: ", context.nodes(), " nodes of ", context.neighbours(),
        context.neighbours() == 1 ? " rank" : " ranks", context.rails ? " on rails" : " in a mesh",
        context.eager() ? ", with eager delivery" : "", ", over ", way, "\n");
    std::ignore = std::fputs(line.c_str(), stderr);
  }

  const Rounds& rounds_;
  const Options& options_;
  Connection made_;
  std::shared_ptr<Resources> resources_ = std::make_shared<Resources>();
};

}  // namespace

Connection connect(const Rounds& rounds, const Options& options) {
  return Connector(rounds, options).run();
}

}  // namespace shuttle::runtime
