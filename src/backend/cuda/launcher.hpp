// The kernels of one communicator, loaded and ready to launch.
#pragma once

#include <array>
#include <tuple>

#include "backend/cuda/gpu_interface.hpp"
#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/stream_order.hpp"
#include "backend/executor.hpp"

namespace shuttle::cuda_backend {

struct Kernel {
  CUfunction function;
  unsigned threads;
  unsigned shared_bytes;  // Dynamic.
  bool uses_pdl;
};

/// A stage's kernels. All are the same unless it `specialises`.
template <typename Stage>
struct Loaded {
  Kernel general;
  std::array<Kernel, protocol::kFormatCount> unmasked;  // By format.
};

/// The device must be current in every method.
class Launcher {
 public:
  /// Loads the kernels for one node.
  Launcher(const transport::Device& device, bool force_vectors);
  /// Replaces them by those for several nodes.
  void span_nodes(GpuInterface& gpu);

  /// Launches the task's stages, each with at most `max_blocks`.
  void launch(const protocol::GroupContext& context, const backend::Task& task, int max_blocks,
              StreamOrder::Choice where) const;

 private:
  template <typename... Stages>
  static std::tuple<Loaded<Stages>...> loaded_type(std::tuple<Row<Stages>...>);

  int sms_;
  CopyPath path_;
  bool spans_nodes_ = false;
  decltype(loaded_type(kKernelTable)) kernels_;
};

}  // namespace shuttle::cuda_backend
