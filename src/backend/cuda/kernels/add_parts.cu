#include "backend/cuda/add_parts.hpp"

#include <algorithm>
#include <cstdint>

#include "backend/cuda/device/accumulator.cuh"
#include "backend/cuda/kernel_table.hpp"
#include "memory/cuda_driver.hpp"

namespace shuttle::cuda_backend {
namespace {

constexpr int kThreads = 128;
constexpr std::int64_t kMaxBlocks = 1 << 20;

__device__ uint4 load_once(const std::byte* from) {
  return __ldcs(reinterpret_cast<const uint4*>(from));
}

}  // namespace

/// A block for each token, and a thread for each vector of its row.
extern "C" __global__ void __launch_bounds__(kThreads)
    shuttle_add_parts(const __grid_constant__ protocol::throughput::Parts parts) {
  with_accumulator(parts.type, [&](auto empty) {
    for (std::int64_t token = blockIdx.x; token < parts.tokens; token += gridDim.x) {
      for (std::int64_t column = std::int64_t{threadIdx.x} * kVectorBytes; column < parts.row_bytes;
           column += std::int64_t{kThreads} * kVectorBytes) {
        const std::int64_t at = token * parts.row_bytes + column;
        auto total = empty;
        for (const std::byte* bias : parts.biases) {
          if (bias != nullptr) total.add(load_once(bias + at), Unweighted{});
        }
#pragma unroll 4
        for (int i = 0; i < parts.count; ++i)
          total.add(load_once(parts.row(token, i) + column), Unweighted{});
        *reinterpret_cast<uint4*>(parts.sums + at) = total.rounded();
      }
    }
  });
}

EntryPoint add_parts_entry_point() {
  return {reinterpret_cast<const void*>(shuttle_add_parts), "shuttle_add_parts", 0};
}

void add_parts(const protocol::throughput::Parts& parts, CUstream_st* stream) {
  protocol::throughput::Parts argument = parts;
  void* arguments = &argument;
  const auto blocks = static_cast<unsigned>(std::min(parts.tokens, kMaxBlocks));
  transport::require(
      cudaLaunchKernel(add_parts_entry_point().address, blocks, kThreads, &arguments, 0, stream),
      "launch the sum of a token's parts");
}

}  // namespace shuttle::cuda_backend
