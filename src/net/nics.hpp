// The host's RDMA NICs, as sysfs shows them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "net/ip.hpp"
#include "net/name_filter.hpp"

namespace shuttle::transport {

struct Nic {
  /// Best first. Beside InfiniBand or EFA, an Ethernet NIC usually leads to the front-end network.
  enum class Kind : std::uint8_t { kInfiniBand, kEfa, kRoce, kOther };

  std::string name;  // Such as "mlx5_0".
  Kind kind;
  std::filesystem::path device;  // Its path in the PCI tree.
  std::string port{};            // The first that is active.
  double rate = 0;               // That port's, in Gb/s; 0 if it is not known.
  bool opens = true;  // A container sees all of its host's NICs, whichever devices it was given.

  [[nodiscard]] bool uses_verbs() const { return kind == Kind::kInfiniBand || kind == Kind::kRoce; }
};

/// Such as "InfiniBand".
const char* kind_name(Nic::Kind kind);

/// Those that have an active port, by name. Their devices are in the dev beside `sysfs`.
std::vector<Nic> rdma_nics(const std::filesystem::path& sysfs = "/sys");
/// The same, and after them those that have none.
std::vector<Nic> installed_rdma_nics(const std::filesystem::path& sysfs = "/sys");

/// Those that open, and that `filter` admits. As in NCCL, it does not apply to EFA.
std::vector<Nic> usable_nics(std::vector<Nic> nics,
                             const NameFilter& filter = NameFilter::for_rdma_nics());
/// Those of the best kind, unless another has more NICs with four times their rate in all; and
/// among them those of the highest rate.
std::vector<Nic> fastest_nics(std::vector<Nic> nics);
/// The IP address in an entry of a RoCE port's GID table, if there is one.
IpAddress gid_address(const Nic& nic, const std::string& index,
                      const std::filesystem::path& sysfs = "/sys");

/// The NIC that shares most of its path through the PCI tree with the GPU, or failing that its NUMA
/// node. The ranks of a node take equally near ones in turn, by their `local_rank`; without a GPU,
/// whose address is then empty, all are equally near. There must be at least one.
Nic nearest_nic(const std::vector<Nic>& nics, const std::string& gpu_pci_address, int local_rank,
                const std::filesystem::path& sysfs = "/sys");

/// The share of `gpus[index]` in the NICs that are nearest it. `gpus` has a PCI address for each
/// rank of the host, and those that have the same nearest NICs divide them. It is never empty.
std::vector<Nic> share_of_nics(const std::vector<Nic>& nics, const std::vector<std::string>& gpus,
                               std::size_t index, const std::filesystem::path& sysfs = "/sys");

}  // namespace shuttle::transport
