#include "backend/cuda/kernel_table.hpp"

namespace shuttle::cuda_backend {
namespace {

using transport::require;

/// Loads a kernel now. Loading it at its first launch would wait for the kernels that are running,
/// and one of those may be waiting for this rank.
Kernel prepare(Kernel kernel, CopyPath path, GpuInterface* across_nodes) {
  constexpr const char* kRemedy = "build Shuttle for this GPU (CMAKE_CUDA_ARCHITECTURES)";
  if (across_nodes != nullptr) kernel.entry = across_nodes->kernel(kernel.name);
  cudaFuncAttributes attributes{};
  require(cudaFuncGetAttributes(&attributes, kernel.entry), "load a kernel", kRemedy);
  if (across_nodes != nullptr) {
    // Its twin has longer lists, and so may have fewer warps. Either takes a whole SM.
    kernel.threads = attributes.maxThreadsPerBlock;
    if (kernel.shared_bytes > 0) kernel.shared_bytes = max_shared_bytes(path);
  }
  const transport::Driver& driver = transport::driver();
  if (across_nodes != nullptr) {
    auto* const loaded = static_cast<CUkernel>(const_cast<void*>(kernel.entry));
    require(driver.cuKernelGetFunction(&kernel.function, loaded), "load a kernel", kRemedy);
  } else {
    require(cudaGetFuncBySymbol(&kernel.function, kernel.entry), "load a kernel", kRemedy);
  }
  require(
      driver.cuFuncSetAttribute(kernel.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                static_cast<int>(kernel.shared_bytes)),
      "give a kernel its shared memory", kRemedy);
  if (kernel.uses_pdl) {
    // Two kernels share an SM only if they split its memory alike between cache and scratch.
    constexpr int kScratchPercent = 42;
    require(
        driver.cuFuncSetAttribute(
            kernel.function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, kScratchPercent),
        "give a kernel its shared memory", kRemedy);
  }
  return kernel;
}

low_latency::Kernels prepare_each(low_latency::Kernels kernels, CopyPath path,
                                  GpuInterface* across_nodes) {
  for (Kernel* kernel : {&kernels.dispatch_send, &kernels.dispatch_receive, &kernels.combine_send,
                         &kernels.combine_receive}) {
    *kernel = prepare(*kernel, path, across_nodes);
  }
  return kernels;
}

}  // namespace

CopyPath choose_path(const transport::Device& device, bool force_vectors) {
  cudaFuncAttributes built{};
  // What the code was compiled for counts, not the card: newer cards can run sm_80's PTX.
  const bool tma =
      !force_vectors &&
      cudaFuncGetAttributes(&built, dispatch_kernel(CopyPath::kTma).entry) == cudaSuccess &&
      built.ptxVersion >= 90 &&
      static_cast<int>(max_shared_bytes(CopyPath::kTma)) <=
          device.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return tma ? CopyPath::kTma : CopyPath::kVector;
}

KernelTable::KernelTable(CopyPath path, GpuInterface* across_nodes)
    : layout(prepare(layout_kernel(), path, across_nodes)),
      plan(prepare(plan_kernel(), path, across_nodes)),
      dispatch(prepare(dispatch_kernel(path), path, across_nodes)),
      deliver(prepare(deliver_kernel(), path, across_nodes)),
      spread(prepare(spread_kernel(path), path, across_nodes)),
      combine(prepare(combine_kernel(path), path, across_nodes)),
      refuse(prepare(refuse_kernel(), path, across_nodes)),
      connect_check(prepare(connect_check_kernel(), path, across_nodes)),
      masks(prepare(masks_kernel(), path, across_nodes)),
      membership(prepare(low_latency::membership_kernel(), path, across_nodes)),
      plain(
          prepare_each({low_latency::dispatch_send_kernel(), low_latency::dispatch_receive_kernel(),
                        low_latency::combine_send_kernel(), low_latency::combine_receive_kernel()},
                       path, across_nodes)),
      masking(across_nodes != nullptr
                  ? plain
                  : prepare_each(low_latency::masking_kernels(), path, nullptr)) {
  prepare(parts_kernel(), path, nullptr);
}

}  // namespace shuttle::cuda_backend
