// The list of ports. Start-up, SHUTTLE_NETWORK, Python's `network=` and `doctor` all read it.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "net/port.hpp"
#include "shuttle/network.hpp"

namespace shuttle::transport {

struct PortProvider {
  const char* name;                  // Its value of SHUTTLE_NETWORK.
  const char* title;                 // Its name in messages.
  std::optional<Network> network{};  // A port for tests has none, and is not offered to users.
  /// Whether the default should try it on this rank. The first port without this is the fallback,
  /// so those after it are opened only by name.
  bool (*suits)(const PortRequest&) = nullptr;

  /// The obstacle of a port that this build lacks, as "problem; remedy". What follows is then null.
  const char* not_built = nullptr;
  Port (*open)(const Bootstrap&, const PortRequest&) = nullptr;
  /// Needed with a `network`. Throws a Failure if the host lacks the port's library.
  PortReport (*describe)(bool for_gpus) = nullptr;
  /// The kernels that are linked with a GPU-initiated port's device code. Null with a proxy.
  const void* kernel_image = nullptr;
};

/// In order of preference. The list is the same in every build, so ranks can exchange indices.
std::span<const PortProvider> port_providers();
/// The one that suits every host.
inline const PortProvider& fallback_port() {
  return *std::ranges::find(port_providers(), nullptr, &PortProvider::suits);
}
/// Indexed by `Network`. Each views a null-terminated literal.
std::span<const std::string_view> network_names();

/// Collective. Opens a port and checks its connections, or throws a StartupFailure on every rank.
using StartPort = std::function<void(const PortProvider&, const PortRequest&)>;

/// Collective. Starts the first port that suits every rank, starts, and has deadlines, or else the
/// fallback. If that fails, one that lacks only deadlines is better than none. Returns the
/// obstacles of the ports that were passed over.
std::string start_default_port(const Bootstrap& bootstrap, const PortRequest& request,
                               const StartPort& start,
                               std::span<const PortProvider> providers = port_providers());
/// Collective. Throws the same StartupFailure on every rank.
Port open_port(const PortProvider& provider, const Bootstrap& bootstrap,
               const PortRequest& request);

}  // namespace shuttle::transport
