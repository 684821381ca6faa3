// The puts that kernels issue themselves. NVSHMEM's device headers are slow to compile, so no
// other file includes them.
#include <device/nvshmem_defines.h>
#include <device/nvshmemx_defines.h>

#include "net/nvshmem/device_state.hpp"
#include "protocol/state/net_command.hpp"

// NVSHMEM defines its device functions only in the device's pass.
#ifdef __CUDA_ARCH__
namespace shuttle::protocol::gpu_port {
namespace {

using transport::nvshmem::DeviceState;

/// A put in NVSHMEM's terms, and in registers: a copy could otherwise alias its own arguments.
struct NvshmemPut {
  __device__ NvshmemPut(const DeviceState& port, const Put& request)
      : to(port.rdma_buffer + request.to),
        from(port.rdma_buffer + request.from),
        bytes(request.bytes),
        signal(request.signal_op.empty() ? nullptr : &port.signals[request.signal_op.index()].word),
        amount(request.signal_op.amount()),
        pe(request.peer / port.ranks_per_pe) {}

  std::byte* to;
  const std::byte* from;
  int bytes;
  std::uint64_t* signal;
  std::uint64_t amount;
  int pe;
};

__device__ int lane() { return static_cast<int>(threadIdx.x % 32); }

/// NVSHMEM's bare signal follows nothing. This one follows the thread's reads, since it may return
/// their space, and its copies to mapped memory, which are plain stores.
__device__ void apply_signal(const NvshmemPut& t) {
  if (t.signal == nullptr) return;
  ::cuda::atomic_thread_fence(order::memory_order_release, ::cuda::thread_scope_system);
  nvshmemx_signal_op(t.signal, t.amount, NVSHMEM_SIGNAL_ADD, t.pe);
}

/// Where the peer's memory is mapped, NVSHMEM copies with one load in flight per lane. So each
/// slice is first brought into the SM's cache, with many. A prefetch would stop at L2.
__device__ void put_in_slices(const NvshmemPut& t) {
  constexpr int kSectorBytes = 32;
  constexpr int kStepBytes = 32 * kSectorBytes;
  constexpr int kSteps = 8;  // With more, the warps of an SM evict each other's.
  for (int first = 0; first < t.bytes; first += kSteps * kStepBytes) {
    const int bytes = min(t.bytes - first, kSteps * kStepBytes);
    unsigned seen = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // No branch, which would make each load wait for the one before.
      const int at = min(step * kStepBytes + lane() * kSectorBytes, bytes - 4);
      seen ^= __ldca(reinterpret_cast<const unsigned*>(t.from + first + at));
    }
    if (seen == 1) __nanosleep(0);  // Loads that nothing uses would be dropped.
    nvshmemx_putmem_nbi_warp(t.to + first, t.from + first, bytes, t.pe);
  }
}

}  // namespace

__device__ bool put(const PortView& port, const Put& request) {
  const auto& state = port.state<DeviceState>();
  const NvshmemPut t(state, request);
  if (!state.queue_pairs.has_room(t.pe)) return false;
  if (request.fenced) nvshmem_fence();
  if (t.bytes == 0) {
    apply_signal(t);
  } else if (t.signal == nullptr) {
    nvshmem_putmem_nbi(t.to, t.from, t.bytes, t.pe);
  } else {
    nvshmem_putmem_signal_nbi(t.to, t.from, t.bytes, t.signal, t.amount, NVSHMEM_SIGNAL_ADD, t.pe);
  }
  return true;
}

__device__ bool put_by_warp(const PortView& port, const Put& request) {
  const auto& state = port.state<DeviceState>();
  const NvshmemPut t(state, request);
  __syncwarp();
  if (__all_sync(~0U, state.queue_pairs.has_room(t.pe) ? 1 : 0) == 0) return false;
  if (t.bytes == 0 || nvshmem_ptr(t.to, t.pe) != nullptr) {
    put_in_slices(t);
    __syncwarp();
    if (lane() == 0) apply_signal(t);
    __syncwarp();
  } else if (t.signal == nullptr) {
    nvshmemx_putmem_nbi_warp(t.to, t.from, t.bytes, t.pe);
  } else {
    nvshmemx_putmem_signal_nbi_warp(t.to, t.from, t.bytes, t.signal, t.amount, NVSHMEM_SIGNAL_ADD,
                                    t.pe);
  }
  return true;
}

__device__ bool has_room(const PortView& port, int peer) {
  const auto& state = port.state<DeviceState>();
  return state.queue_pairs.has_room(peer / state.ranks_per_pe);
}

__device__ FlushProgress flush(const PortView& port, FlushProgress progress) {
  const auto& state = port.state<DeviceState>();
  if (state.queue_pairs.count == 0) {
    nvshmem_quiet();  // With no NIC, this is only a fence.
    return {};
  }
  progress = state.queue_pairs.advance(progress);
  if (progress.peer >= 0) {
    progress.peer = progress.peer * state.ranks_per_pe + state.rail;
  } else {
    // Copies to mapped memory are plain stores. And no reuse of a put's bytes may pass the polls.
    full_fence();
  }
  return progress;
}

}  // namespace shuttle::protocol::gpu_port
#endif
