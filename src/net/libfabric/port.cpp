#include "net/libfabric/port.hpp"

#include <algorithm>
#include <memory>

#include "common/environment.hpp"
#include "common/host_id.hpp"
#include "net/libfabric/carrier.hpp"
#include "net/libfabric/catalogue.hpp"
#include "net/libfabric/choice.hpp"
#include "net/proxy/proxy.hpp"
#include "net/proxy/striped_carrier.hpp"

namespace shuttle::transport::libfabric {
namespace {

/// What must be the same on every rank, in words.
struct Summary : std::array<char, 128> {
  [[nodiscard]] bool valid() const { return back() == '\0'; }
};

struct PciAddress : std::array<char, 32> {
  [[nodiscard]] bool valid() const { return back() == '\0'; }
};

Summary summary_of(const Offer& offer, Nic::Kind kind) {
  std::string text = offer.provider;
  if (offer.family() == Family::kVerbs) text += concat(" (", kind_name(kind), ")");
  if (offer.addressing == Addressing::kIpv4) text += " over IPv4";
  if (offer.addressing == Addressing::kIpv6) text += " over IPv6";
  if (offer.gpu_memory) text += " with GPU memory";
  Summary chosen{};
  text.copy(chosen.data(), chosen.size() - 1);
  return chosen;
}

/// The steps in which the ranks agree on a provider, open their endpoints and exchange addresses.
class Opener {
 public:
  Opener(const Bootstrap& bootstrap, const PortRequest& request)
      : bootstrap_(bootstrap), request_(request) {}

  Port run() {
    const auto hosts = bootstrap_.gather(HostId::here);
    check_nodes(hosts);
    const auto gpus = bootstrap_.gather([&] {
      PciAddress address{};
      if (request_.gpu) request_.gpu->pci_address().copy(address.data(), address.size() - 1);
      return address;
    });
    check_agreement(bootstrap_.gather([&] { return select(hosts, gpus); }));
    // A rank's n-th NIC writes to its peers' n-th.
    const std::size_t stripes =
        std::ranges::min(bootstrap_.gather([&] { return stripes_.size(); }));
    stripes_.resize(std::clamp<std::size_t>(stripes, 1, stripes_.size()));

    const int node_size = request_.topology.node_size;
    PeerMapping rdma_buffers = make_rdma_buffers();
    PeerMapping proxy_memory =
        share_host_memory(bootstrap_, request_, ProxyMemory::bytes(request_.signals), node_size);

    const Region& own = rdma_buffers.segments[request_.topology.local_rank()];
    std::unique_ptr<RmaCarrier> first = open_carrier(stripes_[0], own);
    std::string description = describe(first->endpoint());
    std::unique_ptr<Carrier> carrier = std::move(first);
    if (stripes_.size() > 1) {
      auto striped = std::make_unique<StripedCarrier>();
      striped->add(std::move(carrier));
      for (std::size_t i = 1; i < stripes_.size(); ++i)
        striped->add(open_carrier(stripes_[i], own));
      carrier = std::move(striped);
    }
    return open_proxied(bootstrap_, request_,
                        {std::move(carrier), std::move(rdma_buffers), std::move(proxy_memory),
                         offer_.gpu_memory, std::move(description), remedy()});
  }

 private:
  /// Collective.
  std::unique_ptr<RmaCarrier> open_carrier(std::size_t offer, const Region& rdma_buffer) {
    std::unique_ptr<RmaCarrier> carrier;
    const auto contacts = bootstrap_.gather([&] {
      carrier = std::make_unique<RmaCarrier>(
          library_, catalogue_->info(offer),
          RmaCarrier::Plan{rdma_buffer, request_.rdma_bytes,
                           offer_.gpu_memory ? request_.gpu.get() : nullptr, request_.peers()});
      return carrier->endpoint().contact();
    });
    bootstrap_.run([&] { carrier->meet(contacts); });
    return carrier;
  }

  Summary select(const std::vector<HostId>& hosts, const std::vector<PciAddress>& gpus) {
    library_ = Library::load();
    const GpuInterface* gpu = request_.gpu.get();
    const Preferences preferences{.providers = variable("FI_PROVIDER").value_or(""),
                                  .tcp_interface = variable("FI_TCP_IFACE").value_or(""),
                                  .nic = request_.nic,
                                  .host_staging = request_.host_staging,
                                  .in_order = request_.in_order,
                                  .service_level = request_.service_level,
                                  .rdma_nics = NameFilter::for_rdma_nics(),
                                  .interfaces = NameFilter::for_interfaces(),
                                  .gid_index = variable("NCCL_IB_GID_INDEX").value_or("")};
    Site site{.release = {FI_MAJOR(library_.version), FI_MINOR(library_.version)},
              .nics = installed_rdma_nics(),
              .gpu = gpu != nullptr ? gpu->pci_address() : "",
              .local_rank = request_.topology.local_rank(),
              .one_host = std::ranges::count(hosts, hosts[0]) == bootstrap_.ranks(),
              .default_interface = default_interface()};
    for (int rank = 0; rank < bootstrap_.ranks(); ++rank) {
      if (rank == bootstrap_.rank()) site.index_in_host = site.host_gpus.size();
      if (hosts[rank] == hosts[bootstrap_.rank()]) site.host_gpus.emplace_back(gpus[rank].data());
    }
    catalogue_ = std::make_unique<Catalogue>(
        library_,
        Catalogue::Extras{gpu != nullptr && !preferences.host_staging, preferences.in_order});
    const Catalogue& catalogue = *catalogue_;
    const Choice choice = choose(catalogue.offers(), preferences, site);
    if (preferences.in_order && request_.topology.rails) {
      throw Failure(
          "with eager delivery on rails, a rank cannot tell when its local peers' rows have "
          "landed, "
          "and so when its endpoint may close",
          "turn it off (SHUTTLE_EAGER=0), or set SHUTTLE_NETWORK=nvshmem");
    }
    offer_ = catalogue.offers()[choice.offer];
    if (offer_.gpu_memory && preferences.in_order) gpu->expect_nic_writes_in_order();
    stripes_ = choice.stripes;
    for (const std::size_t offer : stripes_) {
      if (choice.low_latency_class) catalogue.info(offer).tx_attr->tclass = FI_TC_LOW_LATENCY;
    }
    return summary_of(offer_, choice.kind);
  }

  void check_nodes(const std::vector<HostId>& hosts) const {
    for (int rank = 0; rank < bootstrap_.ranks(); ++rank) {
      if (hosts[rank] == hosts[rank - request_.topology.local_rank_of(rank)]) continue;
      throw StartupFailure(
          rank,
          "its node spans hosts, and with libfabric a node's ranks share host memory; set "
          "SHUTTLE_NETWORK=nvshmem, or make each host a node (SHUTTLE_RANKS_PER_NODE)");
    }
  }

  static void check_agreement(const std::vector<Summary>& chosen) {
    for (int rank = 1; rank < std::ssize(chosen); ++rank) {
      if (chosen[rank] == chosen[0]) continue;
      throw StartupFailure(
          rank,
          concat("libfabric gives it ", chosen[rank].data(), ", and rank 0 ", chosen[0].data(),
                 "; install the same libfabric on every host, and give all ranks the same "
                 "FI_PROVIDER and the same kind of NIC (SHUTTLE_NIC or NCCL_IB_HCA)"));
    }
  }

  [[nodiscard]] PeerMapping make_rdma_buffers() const {
    const std::size_t bytes = request_.rdma_bytes + RmaCarrier::kSinkBytes;
    const int node_size = request_.topology.node_size;
    if (!offer_.gpu_memory) return share_host_memory(bootstrap_, request_, bytes, node_size);
    MemorySystem* memory = nullptr;
    bootstrap_.run([&] { memory = &request_.gpu->registrable_memory(); });
    return connect(bootstrap_, *memory,
                   {.segment_bytes = bytes,
                    .cleared_bytes = bytes,
                    .heap_bytes = 0,
                    .allow_fabric = request_.allow_fabric,
                    .timeout = request_.timeout,
                    .together = node_size});
  }

  [[nodiscard]] std::string describe(const Endpoint& endpoint) const {
    std::string nics;
    for (const std::size_t offer : stripes_)
      nics += (nics.empty() ? "" : "+") + catalogue_->offers()[offer].nic;
    std::string port = concat("libfabric (", offer_.provider, " on ", nics, ")");
    if (!request_.gpu) return port;
    if (!offer_.gpu_memory) return port + ", staged through host memory";
    return port + ", with GPU memory registered" + (endpoint.uses_dma_buf() ? " as a dma-buf" : "");
  }

  [[nodiscard]] std::string remedy() const {
    return concat("check the route from ", offer_.nic,
                  offer_.family() == Family::kEfa ? " and the security group" : " and any firewall",
                  ", or name each rank's NIC in SHUTTLE_NIC");
  }

  const Bootstrap& bootstrap_;
  const PortRequest& request_;
  Library library_{};
  std::unique_ptr<Catalogue> catalogue_;
  Offer offer_;
  std::vector<std::size_t> stripes_;  // Offers, of which `offer_` is the first.
};

}  // namespace

Port open(const Bootstrap& bootstrap, const PortRequest& request) {
  return Opener(bootstrap, request).run();
}

PortReport describe(bool for_gpus) {
  const Library library = Library::load();
  const Catalogue catalogue(library, {.gpu_memory = for_gpus, .ordered = false});
  std::vector<PortReport::Offer> offers;
  for (const Offer& offer : catalogue.offers())
    offers.push_back({offer.provider, offer.nic, offer.rdma(), offer.gpu_memory});
  return {concat(FI_MAJOR(library.version), ".", FI_MINOR(library.version)), offers};
}

}  // namespace shuttle::transport::libfabric
