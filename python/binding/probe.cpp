#include "probe.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "all_gather.hpp"
#include "net/nics.hpp"
#include "net/registry.hpp"
#include "runtime/setup/probe.hpp"

namespace nb = nanobind;

namespace shuttle::binding {
namespace {

/// The system's names need not be UTF-8.
nb::object text(const std::string& bytes) {
  return nb::bytes(bytes.data(), bytes.size()).attr("decode")("utf-8", "replace");
}

/// Runs `action`, turning what the lower layers throw into the public error, in the same words.
template <typename Action>
auto reported(Action action) {
  try {
    const WithoutGil no_gil;
    return action();
  } catch (const transport::StartupFailure& error) {
    throw Error(ErrorCode::kSystem, error.culprit(), error.what());
  } catch (const Failure& error) {
    throw Error(ErrorCode::kSystem, -1, error.what());
  }
}

nb::object to_python(const std::vector<cuda_backend::Gpu>& gpus) {
  nb::list found;
  for (const cuda_backend::Gpu& gpu : gpus) {
    found.append(nb::make_tuple(text(gpu.name), gpu.pci_address, gpu.architecture, gpu.sms,
                                gpu.bytes, gpu.rdma, gpu.dma_buf, gpu.unreachable));
  }
  return found;
}

nb::object to_python(const transport::PortReport& report) {
  if (!report.offers) return nb::make_tuple(report.version, nb::none());
  nb::list offers;
  for (const transport::PortReport::Offer& offer : *report.offers)
    offers.append(
        nb::make_tuple(text(offer.provider), text(offer.nic), offer.rdma, offer.gpu_memory));
  return nb::make_tuple(report.version, offers);
}

template <typename T>
nb::object value_or_reason(const runtime::Found<T>& found) {
  const T* value = std::get_if<T>(&found);
  return value != nullptr ? to_python(*value) : text(std::get<std::string>(found));
}

nb::tuple probe_host() {
  const runtime::HostProbe host = reported(runtime::probe_host);
  nb::dict ports;
  for (const auto& [provider, report] : host.ports)
    ports[provider->title] = value_or_reason(report);
  return nb::make_tuple(value_or_reason(host.gpus), ports);
}

/// Loads no library.
nb::object missing_network() {
  const char* reason = transport::fallback_port().not_built;
  return reason != nullptr ? text(reason) : nb::none();
}

nb::list nics(const std::string& sysfs) {
  using transport::Nic;
  const std::vector<Nic> active = transport::rdma_nics(sysfs);
  nb::list found;
  for (const Nic& nic : transport::installed_rdma_nics(sysfs)) {
    found.append(nb::make_tuple(text(nic.name), transport::kind_name(nic.kind),
                                std::ranges::count(active, nic.name, &Nic::name) > 0));
  }
  return found;
}

nb::object nearest_nic(const std::string& sysfs, const std::string& gpu_pci_address,
                       int local_rank) {
  const std::vector<transport::Nic> active = transport::rdma_nics(sysfs);
  if (active.empty()) return nb::none();
  return text(transport::nearest_nic(active, gpu_pci_address, local_rank, sysfs).name);
}

nb::tuple probe_startup(int rank, int ranks, const nb::callable& gather, bool cuda) {
  const AllGather all_gather = all_gather_of(gather);
  const runtime::StartupProbe found = reported([&] {
    return runtime::probe_startup(transport::Bootstrap(rank, ranks, all_gather),
                                  cuda ? Backend::kCuda : Backend::kCpu);
  });
  const protocol::RankTopology& topology = found.topology;
  nb::list hops;
  for (int peer = 0; peer < ranks; ++peer) {
    hops.append(topology.same_node(peer)
                    ? nb::none()
                    : nb::object(nb::make_tuple(topology.rail_peer(topology.node_of(peer)),
                                                topology.first_hop(peer))));
  }
  return nb::make_tuple(topology.node_size, topology.rails, text(found.port),
                        text(found.fallback_reason), hops, cuda && found.link == NodeLink::kHost);
}

}  // namespace

void bind_probe(nb::module_& module) {
  module.def("missing_network", missing_network);
  module.def("nics", nics);
  module.def("nearest_nic", nearest_nic);
  module.def("probe_host", probe_host);
  module.def("probe_startup", probe_startup);
}

}  // namespace shuttle::binding
