#include "runtime/setup/probe.hpp"

#include "runtime/setup/connect.hpp"
#include "runtime/setup/drain.hpp"

namespace shuttle::runtime {

StartupProbe probe_startup(const transport::Bootstrap& bootstrap, Backend backend) {
  Options options;
  options.backend = backend;
  // With any staging, start-up also tries the routes that only low-latency calls take.
  options.staging_bytes = std::size_t{1} << 20U;
  const Connection made = connect(bootstrap, options);
  // As a round, so that no rank closes its port while a peer's greeting is on its way there.
  bootstrap.run([&] {
    made.executor->drain();
    drain_network(made.context, *made.executor, /*unreceived=*/false);
  });
  return {static_cast<const protocol::RankTopology&>(made.context), made.port,
          made.fallback_reason};
}

}  // namespace shuttle::runtime
