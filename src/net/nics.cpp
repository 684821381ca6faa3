#include "net/nics.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <map>
#include <optional>
#include <utility>

#include "common/file_descriptor.hpp"

namespace shuttle::transport {
namespace {

namespace fs = std::filesystem;

// What sysfs does not show reads as empty: containers hide parts of it.
std::string first_line(const fs::path& file) {
  std::string line;
  std::ifstream stream(file);
  std::getline(stream, line);
  return line;
}

fs::path resolved(const fs::path& link) {
  std::error_code ignored;
  return fs::canonical(link, ignored);
}

std::vector<fs::path> children(const fs::path& folder) {
  std::error_code ignored;
  std::vector<fs::path> found(fs::directory_iterator(folder, ignored), {});
  std::ranges::sort(found);
  return found;
}

std::optional<fs::path> active_port(const fs::path& nic) {
  for (const fs::path& port : children(nic / "ports")) {
    if (first_line(port / "state").ends_with(": ACTIVE")) return port;
  }
  return std::nullopt;
}

Nic::Kind kind_of(const fs::path& nic, const fs::path& port) {
  if (resolved(nic / "device/driver").filename() == "efa") return Nic::Kind::kEfa;
  const std::string link = first_line(port / "link_layer");
  if (link == "InfiniBand") return Nic::Kind::kInfiniBand;
  // An iWARP NIC's link is Ethernet too, but it is not a channel adapter.
  if (link == "Ethernet" && first_line(nic / "node_type").ends_with(": CA")) {
    return Nic::Kind::kRoce;
  }
  return Nic::Kind::kOther;
}

/// Such as "400 Gb/sec (4X NDR)".
double rate_of(const fs::path& port) {
  return std::strtod(first_line(port / "rate").c_str(), nullptr);
}

/// The numbers of uverbs3 and mlx5_3 need not go together. Where sysfs hides which device is the
/// NIC's, only the network's library can tell.
bool can_open(const fs::path& nic, const fs::path& sysfs) {
  for (const fs::path& verbs : children(sysfs / "class/infiniband_verbs")) {
    if (first_line(verbs / "ibdev") != nic.filename()) continue;
    const fs::path device = sysfs.parent_path() / "dev/infiniband" / verbs.filename();
    return static_cast<bool>(FileDescriptor(::open(device.c_str(), O_RDWR | O_CLOEXEC)));
  }
  return true;
}

/// Greater is nearer.
std::pair<std::ptrdiff_t, bool> nearness(const fs::path& gpu, const fs::path& nic) {
  if (gpu.empty()) return {};
  const auto fork = std::mismatch(gpu.begin(), gpu.end(), nic.begin(), nic.end()).first;
  return {std::distance(gpu.begin(), fork),
          first_line(gpu / "numa_node") == first_line(nic / "numa_node")};
}

fs::path find_gpu(std::string address, const fs::path& sysfs) {
  if (address.empty()) return {};
  // CUDA writes the digits in upper case.
  for (char& letter : address) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return resolved(sysfs / "bus/pci/devices" / address);
}

std::vector<const Nic*> nearest_nics(const std::vector<Nic>& nics, const fs::path& gpu) {
  auto best = nearness(gpu, nics.at(0).device);
  std::vector<const Nic*> nearest;
  for (const Nic& nic : nics) {
    const auto near = nearness(gpu, nic.device);
    if (near < best) continue;
    if (near > best) nearest.clear();
    best = near;
    nearest.push_back(&nic);
  }
  return nearest;
}

}  // namespace

const char* kind_name(Nic::Kind kind) {
  constexpr std::array kNames{"InfiniBand", "EFA", "RoCE", "other"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::vector<Nic> rdma_nics(const fs::path& sysfs) {
  std::vector<Nic> nics;
  for (const fs::path& nic : children(sysfs / "class/infiniband")) {
    if (const auto port = active_port(nic)) {
      nics.push_back({nic.filename(), kind_of(nic, *port), resolved(nic / "device"),
                      port->filename(), rate_of(*port), can_open(nic, sysfs)});
    }
  }
  return nics;
}

std::vector<Nic> installed_rdma_nics(const fs::path& sysfs) {
  std::vector<Nic> nics = rdma_nics(sysfs);
  for (const fs::path& nic : children(sysfs / "class/infiniband")) {
    if (!active_port(nic))
      nics.push_back({nic.filename(), Nic::Kind::kOther, resolved(nic / "device")});
  }
  return nics;
}

std::vector<Nic> usable_nics(std::vector<Nic> nics, const NameFilter& filter) {
  std::erase_if(nics, [&](const Nic& nic) {
    return !nic.opens || (nic.kind != Nic::Kind::kEfa && !filter.admits(nic.name, nic.port));
  });
  return nics;
}

std::vector<Nic> fastest_nics(std::vector<Nic> nics) {
  struct Group {
    int count = 0;
    double rate = 0;
  };
  std::map<Nic::Kind, Group> kinds;
  for (const Nic& nic : nics) {
    ++kinds[nic.kind].count;
    kinds[nic.kind].rate += nic.rate;
  }
  // A few ports for storage, or for managing NVSwitches, must not win over the GPUs' own network.
  auto best = kinds.begin();
  for (auto kind = best; kind != kinds.end(); ++kind) {
    const Group& group = kind->second;
    if (group.count > best->second.count && group.rate >= 4 * best->second.rate) best = kind;
  }
  std::erase_if(nics, [&](const Nic& nic) { return nic.kind != best->first; });
  if (nics.empty()) return nics;
  const auto rate = std::ranges::max(nics, {}, &Nic::rate).rate;
  std::erase_if(nics, [&](const Nic& nic) { return nic.rate != rate; });
  return nics;
}

IpAddress gid_address(const Nic& nic, const std::string& index, const fs::path& sysfs) {
  if (nic.kind != Nic::Kind::kRoce) return {};
  return IpAddress::parse(
      first_line(sysfs / "class/infiniband" / nic.name / "ports" / nic.port / "gids" / index));
}

Nic nearest_nic(const std::vector<Nic>& nics, const std::string& gpu_pci_address, int local_rank,
                const fs::path& sysfs) {
  const auto nearest = nearest_nics(nics, find_gpu(gpu_pci_address, sysfs));
  return *nearest[local_rank % nearest.size()];
}

std::vector<Nic> share_of_nics(const std::vector<Nic>& nics, const std::vector<std::string>& gpus,
                               std::size_t index, const fs::path& sysfs) {
  const auto nearest = nearest_nics(nics, find_gpu(gpus.at(index), sysfs));
  std::size_t before = 0;
  std::size_t sharers = 1;
  for (std::size_t other = 0; other < gpus.size(); ++other) {
    if (other == index || nearest_nics(nics, find_gpu(gpus[other], sysfs)) != nearest) continue;
    ++sharers;
    if (other < index) ++before;
  }
  std::vector<Nic> share;
  for (std::size_t at = before % nearest.size(); at < nearest.size(); at += sharers)
    share.push_back(*nearest[at]);
  return share;
}

}  // namespace shuttle::transport
