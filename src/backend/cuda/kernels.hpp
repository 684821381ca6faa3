// The kernels, as the host launches them. Each takes the Context and its stage's arguments.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUfunc_st;

namespace shuttle::cuda_backend {

struct Kernel {
  const void* entry;
  const char* name;  // Its twin for several nodes is found by this.
  int threads;
  std::size_t shared_bytes;       // Dynamic.
  bool uses_pdl = false;          // It waits by itself for the kernel before it.
  CUfunc_st* function = nullptr;  // Once it is loaded.
};

/// The first two members of the Kernel for an `extern "C"` entry.
#define SHUTTLE_ENTRY(function) reinterpret_cast<const void*>(function), #function

enum class CopyPath : std::uint8_t { kTma, kVector };

/// What a block may have on sm_90, and on the smallest card that takes the vector path.
constexpr std::size_t max_shared_bytes(CopyPath path) {
  return std::size_t{path == CopyPath::kTma ? 227U : 99U} << 10U;
}

Kernel layout_kernel();
Kernel plan_kernel();
Kernel dispatch_kernel(CopyPath path);
Kernel deliver_kernel();
Kernel spread_kernel(CopyPath path);
Kernel combine_kernel(CopyPath path);
Kernel refuse_kernel();
Kernel connect_check_kernel();
Kernel masks_kernel();
Kernel parts_kernel();  // It takes only its Parts, and has no twin.

namespace low_latency {
Kernel membership_kernel();
Kernel dispatch_send_kernel();
Kernel dispatch_receive_kernel();
Kernel combine_send_kernel();
Kernel combine_receive_kernel();

struct Kernels {
  Kernel dispatch_send;
  Kernel dispatch_receive;
  Kernel combine_send;
  Kernel combine_receive;
};
Kernels masking_kernels();
}  // namespace low_latency

}  // namespace shuttle::cuda_backend
