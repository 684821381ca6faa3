#include "net/registry.hpp"

#include <algorithm>
#include <array>
#include <functional>

#include "net/libfabric/port.hpp"
#include "net/nics.hpp"
#include "net/nvshmem/port.hpp"
#include "net/wire/port.hpp"

namespace shuttle::transport {
namespace {

bool gpu_can_drive_nic(const PortRequest& request) {
  return request.gpu && !request.host_staging &&
         std::ranges::any_of(usable_nics(rdma_nics()), &Nic::uses_verbs);
}

// A port's CMake file defines its macro, by calling shuttle_port().
constexpr std::array kProviders{
    PortProvider{
        .name = "nvshmem",
        .title = "NVSHMEM",
        .network = Network::kNvshmem,
        .suits = gpu_can_drive_nic,
#ifdef SHUTTLE_PORT_NVSHMEM
        .open = nvshmem::open,
        .describe = nvshmem::describe,
        .kernel_image = shuttle_kernels_nvshmem,
#else
        .not_built = "this build of Shuttle has no NVSHMEM; install nvidia-nvshmem-cu13 (or -cu12) "
                     "and build Shuttle again with CUDA, or set SHUTTLE_NETWORK=libfabric",
#endif
    },
    PortProvider{
        .name = "libfabric",
        .title = "libfabric",
        .network = Network::kLibfabric,
#ifdef SHUTTLE_PORT_LIBFABRIC
        .open = libfabric::open,
        .describe = libfabric::describe,
#else
        .not_built = "this build of Shuttle has no libfabric port; install libfabric's headers "
                     "(libfabric-dev on Debian and Ubuntu), and build Shuttle again",
#endif
    },
    PortProvider{.name = "wire", .title = "the test wire", .open = wire::open},
};

static_assert(kProviders.back().suits == nullptr, "the search for a default must end");

constexpr auto kNetworkNames = [] {
  constexpr auto kCount = std::ranges::count_if(
      kProviders, [](const PortProvider& provider) { return provider.network.has_value(); });
  std::array<std::string_view, kCount> names;
  for (const PortProvider& provider : kProviders) {
    if (provider.network) names.at(static_cast<std::size_t>(*provider.network)) = provider.name;
  }
  return names;
}();

std::string obstacle(const PortProvider& provider, const StartupFailure& failure) {
  return concat("not ", provider.title, ": rank ", failure.culprit(), ": ", failure.what());
}

}  // namespace

std::span<const PortProvider> port_providers() { return kProviders; }

std::span<const std::string_view> network_names() { return kNetworkNames; }

std::string start_default_port(const Bootstrap& bootstrap, const PortRequest& request,
                               const StartPort& start, std::span<const PortProvider> providers) {
  PortRequest with_deadlines = request;
  with_deadlines.needs_deadlines = true;
  std::string obstacles;
  const PortProvider* provider = providers.data();
  for (; provider->suits != nullptr; ++provider) {
    const auto suited = bootstrap.gather([&] { return provider->suits(request) ? 1 : 0; });
    if (!std::ranges::all_of(suited, std::identity())) continue;
    try {
      start(*provider, with_deadlines);
      return obstacles;
    } catch (const PortHung&) {
      throw;
    } catch (const StartupFailure& failure) {
      obstacles += concat(obstacles.empty() ? "" : "; ", obstacle(*provider, failure));
    }
  }
  try {
    start(*provider, request);
    return obstacles;
  } catch (const StartupFailure& failure) {
    if (obstacles.empty()) throw;
    throw StartupFailure(failure.culprit(), concat(failure.what(), " (", obstacles, ")"));
  }
}

Port open_port(const PortProvider& provider, const Bootstrap& bootstrap,
               const PortRequest& request) {
  // Ranks may have different builds, so all take this step, and all fail if one lacks the port.
  bootstrap.run([&] {
    if (provider.not_built != nullptr) throw std::runtime_error(provider.not_built);
  });
  return provider.open(bootstrap, request);
}

}  // namespace shuttle::transport
