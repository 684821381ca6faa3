// The GPUs of this host, for `shuttle-ep doctor`.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace shuttle::cuda_backend {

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

/// Those that this process sees, by ordinal. Creates no context. Throws a Failure if it
/// cannot ask.
std::vector<Gpu> find_gpus();

/// Waits for all of this process's work on that GPU. A failure of that work is left for its owner.
void await_gpu(int ordinal) noexcept;

}  // namespace shuttle::cuda_backend
