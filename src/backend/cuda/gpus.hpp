// What can be asked about this host's GPUs without an executor.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "memory/clique.hpp"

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

/// The current GPU's clique, if it has one and can export fabric handles.
std::optional<transport::Clique> usable_clique();

/// The same memory, but it is let go only once all of this process's work on the current GPU has
/// ended, as by `cudaFree`.
std::shared_ptr<void> released_when_idle(std::shared_ptr<void> memory);

}  // namespace shuttle::cuda_backend
