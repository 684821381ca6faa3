// All the kernels of one communicator, loaded and ready to launch.
#pragma once

#include "backend/cuda/gpu_interface.hpp"
#include "backend/cuda/kernels.hpp"

namespace shuttle::gpu {

CopyPath choose_path(const transport::Device& device, bool force_vectors);

struct KernelSet {
  /// Those for one node, or, with an accelerator, its set for several.
  explicit KernelSet(CopyPath path, Accelerator* across_nodes = nullptr);

  Kernel layout;
  Kernel plan;
  Kernel dispatch;
  Kernel deliver;
  Kernel spread;
  Kernel combine;
  Kernel refuse;
  Kernel greet;
  Kernel masks;
  Kernel muster;
  low_latency::Kernels plain;
  low_latency::Kernels masking;
};

}  // namespace shuttle::gpu
