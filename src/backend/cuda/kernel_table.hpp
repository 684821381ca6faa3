// All the kernels of one communicator, loaded and ready to launch.
#pragma once

#include "backend/cuda/gpu_interface.hpp"
#include "backend/cuda/kernels.hpp"

namespace shuttle::cuda_backend {

CopyPath choose_path(const transport::Device& device, bool force_vectors);

struct KernelTable {
  /// Those for one node, or, with an accelerator, its set for several.
  explicit KernelTable(CopyPath path, GpuInterface* across_nodes = nullptr);

  Kernel layout;
  Kernel plan;
  Kernel dispatch;
  Kernel deliver;
  Kernel spread;
  Kernel combine;
  Kernel refuse;
  Kernel connect_check;
  Kernel masks;
  Kernel membership;
  low_latency::Kernels plain;
  low_latency::Kernels masking;
};

}  // namespace shuttle::cuda_backend
