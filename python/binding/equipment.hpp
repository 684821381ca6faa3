// What this build can find of GPUs and network libraries. Where there is none, each call throws
// the library's own "problem; remedy".
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "net/libfabric/offer.hpp"

namespace shuttle::binding {

struct Gpu {
  std::string name;
  std::string pci_address;
  int architecture;  // Such as 90.
  int sms;
  std::size_t bytes;
  bool rdma;  // Whether a NIC can register the kind of memory that Shuttle allocates.
  bool dma_buf;
  std::vector<int> unreachable;  // The other GPUs to which it has no peer access.
};

/// Those that this process sees, by ordinal. It creates no context.
std::vector<Gpu> find_gpus();

struct Libfabric {
  transport::libfabric::Release release;
  std::vector<transport::libfabric::Offer> offers;
};

Libfabric find_libfabric(bool for_gpus);

/// Its version.
std::string find_nvshmem();

}  // namespace shuttle::binding
