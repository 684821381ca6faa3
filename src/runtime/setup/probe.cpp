#include "runtime/setup/probe.hpp"

#include "runtime/setup/connect.hpp"
#include "runtime/setup/drain.hpp"

namespace shuttle::runtime {

Rehearsal rehearse(const transport::Rounds& rounds, Backend backend) {
  Options options;
  options.backend = backend;
  // With any staging, start-up also tries the routes that only low-latency calls take.
  options.staging_bytes = std::size_t{1} << 20U;
  const Connection made = connect(rounds, options);
  // As a round, so that no rank closes its port while a peer's greeting is on its way there.
  rounds.run([&] {
    made.executor->drain();
    finish_traffic(made.context, *made.executor, /*unreceived=*/false);
  });
  return {static_cast<const protocol::Geometry&>(made.context), made.port, made.aside};
}

}  // namespace shuttle::runtime
