// The kernel that issues `proxy_rate`'s commands.
#include <stdexcept>

#include "backend/cuda/device/threads.cuh"
#include "commands.hpp"

namespace shuttle::benchmark {
namespace {

using Context = protocol::Context<protocol::AcrossNodes>;

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads)
    issue_kernel(const __grid_constant__ Context context, int tokens) {
  issue(cuda_backend::Block<kThreads>(), context, tokens);
}

void finish(cudaError_t status) {
  if (status == cudaSuccess) status = cudaDeviceSynchronize();
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

void clear_on_gpu(protocol::ControlBlock* control) {
  finish(cudaMemset(control, 0, sizeof(*control)));
}

void issue_on_gpu(const protocol::GroupContext& context, int tokens, int blocks) {
  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = kThreads;
  finish(cudaLaunchKernelEx(&config, issue_kernel, Context::of(context), tokens));
}

}  // namespace shuttle::benchmark
