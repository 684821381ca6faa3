#include "backend/cuda/device/threads.cuh"
#include "backend/cuda/kernels.hpp"
#include "protocol/throughput/plan.hpp"

namespace shuttle::cuda_backend {

constexpr int kPlanThreads = 512;  // More would leave too few registers for a header.

extern "C" __global__ void __launch_bounds__(kPlanThreads, 1)
    shuttle_plan(const __grid_constant__ protocol::KernelContext context,
                 const __grid_constant__ protocol::throughput::PlanArgs args) {
  __shared__ protocol::throughput::PlanScratch scratch;
  protocol::throughput::run_plan(Block<kPlanThreads>{}, context, args, scratch);
}

Kernel plan_kernel() { return {SHUTTLE_ENTRY(shuttle_plan), kPlanThreads, 0}; }

}  // namespace shuttle::cuda_backend
