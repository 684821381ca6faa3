// The host's RDMA NICs, as sysfs shows them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace shuttle::transport {

struct Nic {
  enum class Kind : std::uint8_t { kInfiniBand, kRoce, kEfa, kOther };

  std::string name;  // Such as "mlx5_0".
  Kind kind;
  std::filesystem::path device;  // Its path in the PCI tree.

  [[nodiscard]] bool uses_verbs() const { return kind == Kind::kInfiniBand || kind == Kind::kRoce; }
};

/// Those that have an active port, by name.
std::vector<Nic> rdma_nics(const std::filesystem::path& sysfs = "/sys");
/// The same, and after them those that have none.
std::vector<Nic> installed_rdma_nics(const std::filesystem::path& sysfs = "/sys");

/// The NIC that shares most of its path through the PCI tree with the GPU, or failing that its NUMA
/// node. The ranks of a node take equally near ones in turn, by their `local_rank`; without a GPU,
/// whose address is then empty, all are equally near. There must be at least one.
Nic nearest_nic(const std::vector<Nic>& nics, const std::string& gpu_pci_address, int local_rank,
                const std::filesystem::path& sysfs = "/sys");

}  // namespace shuttle::transport
