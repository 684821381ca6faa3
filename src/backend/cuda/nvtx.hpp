#pragma once

namespace shuttle::cuda_backend {

/// Marks its lifetime as an NVTX range in the domain "shuttle". Without a profiler it does nothing.
class NvtxRange {
 public:
  explicit NvtxRange(const char* name);
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange();  // NOLINT(performance-trivially-destructible): only without CUDA.
};

}  // namespace shuttle::cuda_backend
