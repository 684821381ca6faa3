#include "runtime/setup/probe.hpp"

#include "runtime/setup/connect.hpp"
#include "runtime/setup/drain.hpp"

namespace shuttle::runtime {
namespace {

template <typename Find>
auto attempt(Find find) -> Found<decltype(find())> {
  try {
    return find();
  } catch (const Failure& failure) {
    return failure.what();
  }
}

}  // namespace

HostProbe probe_host() {
  HostProbe host{attempt(cuda_backend::find_gpus), {}};
  const auto* gpus = std::get_if<0>(&host.gpus);
  const bool for_gpus = gpus != nullptr && !gpus->empty();
  host.ports.resize(transport::network_names().size());
  for (const transport::PortProvider& provider : transport::port_providers()) {
    if (!provider.network) continue;
    host.ports[static_cast<std::size_t>(*provider.network)] = {
        &provider, provider.not_built != nullptr ? provider.not_built : attempt([&] {
          return provider.describe(for_gpus);
        })};
  }
  return host;
}

StartupProbe probe_startup(const transport::Bootstrap& bootstrap, Backend backend) {
  Options options;
  options.backend = backend;
  // With any staging, start-up also tries the routes that only low-latency calls take.
  options.staging_bytes = std::size_t{1} << 20U;
  const Connection made = connect(bootstrap, options);
  // Collective, so that no rank closes its port while a peer's connect check is on its way there.
  bootstrap.run([&] {
    made.executor->drain();
    drain_network(made.context, *made.executor, /*unreceived=*/false);
  });
  return {static_cast<const protocol::RankTopology&>(made.context), made.port, made.fallback_reason,
          made.link};
}

}  // namespace shuttle::runtime
