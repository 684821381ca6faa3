#include "doctor.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "all_gather.hpp"
#include "equipment.hpp"
#include "net/nics.hpp"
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

nb::list gpus() {
  nb::list found;
  for (const Gpu& gpu : reported(find_gpus)) {
    found.append(nb::make_tuple(text(gpu.name), gpu.pci_address, gpu.architecture, gpu.sms,
                                gpu.bytes, gpu.rdma, gpu.dma_buf, gpu.unreachable));
  }
  return found;
}

nb::list nics(const std::string& sysfs) {
  using transport::Nic;
  constexpr std::array kKinds{"InfiniBand", "RoCE", "EFA", "other"};  // By Nic::Kind.
  const std::vector<Nic> active = transport::rdma_nics(sysfs);
  nb::list found;
  for (const Nic& nic : transport::installed_rdma_nics(sysfs)) {
    found.append(nb::make_tuple(text(nic.name), kKinds.at(static_cast<std::size_t>(nic.kind)),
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

nb::tuple libfabric(bool for_gpus) {
  const Libfabric found = reported([&] { return find_libfabric(for_gpus); });
  nb::list offers;
  for (const transport::libfabric::Offer& offer : found.offers) {
    offers.append(
        nb::make_tuple(text(offer.provider), text(offer.nic), offer.rdma(), offer.gpu_memory));
  }
  return nb::make_tuple(nb::make_tuple(found.release.first, found.release.second), offers);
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
                        text(found.fallback_reason), hops);
}

}  // namespace

void bind_doctor(nb::module_& module) {
  module.def("gpus", gpus);
  module.def("nics", nics);
  module.def("nearest_nic", nearest_nic);
  module.def("libfabric", libfabric);
  module.def("nvshmem", [] { return reported(find_nvshmem); });
  module.def("rehearse", probe_startup);
}

}  // namespace shuttle::binding
