// Which of libfabric's offers a rank takes. Nothing here touches a NIC or the library.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "net/libfabric/offer.hpp"
#include "net/nics.hpp"

namespace shuttle::transport::libfabric {

/// What the user asked for.
struct Preferences {
  std::string providers{};      // FI_PROVIDER.
  std::string tcp_interface{};  // FI_TCP_IFACE.
  std::string nic{};
  bool host_staging = false;
  bool in_order = false;
  std::optional<int> service_level{};
  // NCCL's, which apply where none of the above names a NIC.
  NameFilter rdma_nics{};
  NameFilter interfaces{};
  std::string gid_index{};
};

/// Where the rank finds itself.
struct Site {
  Release release{};  // Of libfabric.
  std::vector<Nic> nics{};
  std::string gpu{};  // Its PCI address; empty on the CPU.
  int local_rank = 0;
  bool one_host = false;            // Whether loopback reaches the whole group.
  std::string default_interface{};  // That of the default route.
  std::filesystem::path sysfs = "/sys";
  std::vector<std::string> host_gpus{};  // The PCI address for each rank of the host,
  std::size_t index_in_host = 0;         // and which of them this rank is.
};

struct Choice {
  std::size_t offer;
  bool low_latency_class;
  Nic::Kind kind;
  std::vector<std::size_t> stripes;  // `offer`, and then its like on any further NICs to use.
};

/// Throws a Failure rather than choose something slower or weaker than the user can expect.
Choice choose(const std::vector<Offer>& offers, const Preferences& preferences, const Site& site);

}  // namespace shuttle::transport::libfabric
