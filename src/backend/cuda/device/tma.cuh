// The TMA copies (PTX's bulk copies) of sm_90 and later, one small function per idea. Before sm_90
// they compile to nothing, and the host never launches a kernel that uses them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cuda/ptx>
#include <nv/target>

namespace shuttle::cuda_backend::tma {

namespace ptx = ::cuda::ptx;

/// Counts the bytes of some loads into shared memory, which one thread announces for them all.
using Barrier = std::uint64_t;

__device__ inline void init(Barrier& barrier) {
  NV_IF_TARGET(NV_PROVIDES_SM_90,
               (ptx::mbarrier_init(&barrier, 1); ptx::fence_proxy_async(ptx::space_shared);))
}

__device__ inline void expect(Barrier& barrier, int bytes) {
  NV_IF_TARGET(NV_PROVIDES_SM_90,
               (ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                               &barrier, bytes);))
}

__device__ inline void load(std::byte* shared, const std::byte* from, int bytes, Barrier& barrier) {
  NV_IF_TARGET(NV_PROVIDES_SM_90, (ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, shared,
                                                      from, bytes, &barrier);))
}

/// Needs no deadline: it waits for this warp's own loads, and for no other thread's progress.
__device__ inline void await_loads(Barrier& barrier, std::uint32_t parity) {
  NV_IF_TARGET(NV_PROVIDES_SM_90, (while (!ptx::mbarrier_try_wait_parity(&barrier, parity)){}))
}

__device__ inline void store(std::byte* to, const std::byte* shared, int bytes) {
  NV_IF_TARGET(NV_PROVIDES_SM_90,
               (ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, to, shared, bytes);))
}

__device__ inline void commit_stores() {
  NV_IF_TARGET(NV_PROVIDES_SM_90, (ptx::cp_async_bulk_commit_group();))
}

/// This thread's stores have read their source. They may not have arrived yet.
__device__ inline void await_stores_read() {
  NV_IF_TARGET(NV_PROVIDES_SM_90, (ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});))
}

/// This thread's stores are complete.
__device__ inline void await_stores() {
  NV_IF_TARGET(NV_PROVIDES_SM_90, (ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});))
}

/// Orders TMA copies with ordinary accesses to global memory, and so with signals.
__device__ inline void fence() {
  NV_IF_TARGET(NV_PROVIDES_SM_90, (ptx::fence_proxy_async(ptx::space_global);))
}

/// The same for shared memory. A barrier alone orders nothing between the two proxies.
__device__ inline void fence_shared() {
  NV_IF_TARGET(NV_PROVIDES_SM_90, (ptx::fence_proxy_async(ptx::space_shared);))
}

}  // namespace shuttle::cuda_backend::tma
