// Which GPUs multi-node NVLink joins, as NVML tells it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace shuttle::transport {

/// GPUs with the same can map each other's memory, whatever their hosts.
struct Clique {
  std::array<std::uint8_t, 16> cluster{};  // Its UUID, which is never all zeros.
  std::uint32_t id = 0;

  bool operator==(const Clique&) const = default;
};

/// Nothing if the GPU is in none, or if there is no NVML that can tell. NVML comes with the driver,
/// so it is loaded at run time.
std::optional<Clique> find_clique(const char* pci_address,
                                  const char* library = "libnvidia-ml.so.1");

}  // namespace shuttle::transport
