#pragma once

namespace shuttle::gpu {

/// Marks its lifetime as an NVTX range in the domain "shuttle". Without a profiler it does nothing.
class Range {
 public:
  explicit Range(const char* name);
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range();  // NOLINT(performance-trivially-destructible): only without CUDA.
};

}  // namespace shuttle::gpu
