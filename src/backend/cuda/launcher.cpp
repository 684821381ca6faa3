#include "backend/cuda/launcher.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace shuttle::cuda_backend {
namespace {

using protocol::AcrossNodes;
using protocol::OneNode;
using protocol::Unmasked;
using transport::driver;
using transport::require;

constexpr const char* kLoad = "load a kernel";

CopyPath choose_path(const transport::Device& device, bool force_vectors) {
  const void* entry = entry_point<stage::Dispatch, OneNode, CopyPath::kTma>().address;
  cudaFuncAttributes built{};
  // What the code was compiled for counts, not the GPU: newer GPUs can run sm_80's PTX.
  const bool tma = !force_vectors && cudaFuncGetAttributes(&built, entry) == cudaSuccess &&
                   built.ptxVersion >= 90 &&
                   static_cast<int>(max_shared_bytes(CopyPath::kTma)) <=
                       device.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return tma ? CopyPath::kTma : CopyPath::kVector;
}

/// Loads a kernel now. Loading it at its first launch would wait for the kernels that are running,
/// and one of those may be waiting for this rank.
CUfunction load_function(const EntryPoint& entry) {
  cudaFuncAttributes attributes{};  // Asking for them loads its code.
  require(cudaFuncGetAttributes(&attributes, entry.address), kLoad, kBuildForGpu);
  CUfunction function = nullptr;
  require(cudaGetFuncBySymbol(&function, entry.address), kLoad, kBuildForGpu);
  return function;
}

template <typename Stage, protocol::Variant V>
Kernel configure(CUfunction function, std::size_t shared_bytes, CopyPath path) {
  const auto set = [&](CUfunction_attribute which, int value) {
    require(driver().cuFuncSetAttribute(function, which, value), "give a kernel its shared memory",
            kBuildForGpu);
  };
  set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, static_cast<int>(shared_bytes));
  // Two kernels share an SM only if they split its memory alike between cache and scratch.
  constexpr int kScratchPercent = 42;
  if (kRow<Stage>.pdl == Pdl::kInStage)
    set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, kScratchPercent);
  // Only code for sm_90 and later has the instruction that waits.
  return {function, static_cast<unsigned>(threads_of<Stage, V>(path)),
          static_cast<unsigned>(shared_bytes),
          kRow<Stage>.pdl != Pdl::kNo && path == CopyPath::kTma};
}

template <typename Stage>
EntryPoint general_entry_point(CopyPath path) {
  if constexpr (Stage::kMoves == stage::Moves::kThroughputRows) {
    if (path == CopyPath::kTma) return entry_point<Stage, OneNode, CopyPath::kTma>();
  }
  return entry_point<Stage, OneNode>();
}

/// For a format that the stage does not specialise, it is that for unquantised rows, if any.
template <typename Stage, std::size_t kRow = 0>
EntryPoint unmasked_entry_point(CopyPath path) {
  constexpr const protocol::Format& kFormat = protocol::kFormats[kRow];
  if constexpr (Stage::specialises(kFormat)) {
    return entry_point<Stage, Unmasked<kFormat.id>>();
  } else if constexpr (kRow > 0) {
    return unmasked_entry_point<Stage>(path);
  } else {
    return general_entry_point<Stage>(path);
  }
}

template <typename Stage>
void load_for_one_node(Loaded<Stage>& loaded, CopyPath path) {
  const auto load = [&](const EntryPoint& entry) {
    return configure<Stage, OneNode>(load_function(entry), entry.shared_bytes, path);
  };
  loaded.general = load(general_entry_point<Stage>(path));
  loaded.unmasked.fill(loaded.general);
  if constexpr (Stage::specialises(protocol::kFormats[0])) {
    loaded.unmasked = [&]<std::size_t... kRows>(std::index_sequence<kRows...>) {
      return std::array{load(unmasked_entry_point<Stage, kRows>(path))...};
    }(std::make_index_sequence<protocol::kFormatCount>{});
  }
}

template <typename Stage>
void load_across_nodes(Loaded<Stage>& loaded, CopyPath path, GpuInterface& gpu) {
  const EntryPoint entry = unmasked_entry_point<Stage>(path);
  // Its scratch is larger than on one node, and it takes a whole SM in any case.
  const std::size_t shared_bytes = entry.shared_bytes > 0 ? max_shared_bytes(path) : 0;
  loaded.general = configure<Stage, AcrossNodes>(gpu.kernel(entry.name), shared_bytes, path);
  loaded.unmasked.fill(loaded.general);
}

template <typename Stage>
const Kernel& choose(const Loaded<Stage>& loaded, bool masks, const typename Stage::Args& args) {
  if constexpr (Stage::kMoves == stage::Moves::kLowLatencyRows) {
    if (!masks) return loaded.unmasked[static_cast<std::size_t>(args.encoding.format)];
  }
  return loaded.general;
}

int blocks_for(stage::OneBlock /*work*/, int /*max_blocks*/, int /*sms*/) { return 1; }

int blocks_for(const stage::Work& work, int max_blocks, int sms) {
  max_blocks = std::min(max_blocks, work.max_blocks);
  if (work.awaits_sends) max_blocks = std::max(std::min(max_blocks, sms - 1), 1);
  return static_cast<int>(
      std::clamp<std::int64_t>(protocol::ceil_div(work.items, work.per_block), 1, max_blocks));
}

/// Straight to the driver, so that the kernel is not looked up again in each launch.
void launch_kernel(const Kernel& kernel, int blocks, CUstream stream, void* context,
                   const void* args) {
  std::array<void*, 2> parameters{context, const_cast<void*>(args)};
  CUlaunchAttribute pdl{};
  pdl.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  pdl.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = kernel.threads,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = kernel.shared_bytes,
                              .hStream = stream,
                              .attrs = &pdl,
                              .numAttrs = kernel.uses_pdl ? 1U : 0U};
  require(driver().cuLaunchKernelEx(&config, kernel.function, parameters.data(), nullptr),
          "launch a kernel");
}

}  // namespace

Launcher::Launcher(const transport::Device& device, bool force_vectors)
    : sms_(device.attribute(cudaDevAttrMultiProcessorCount)),
      path_(choose_path(device, force_vectors)) {
  std::apply([&](auto&... loaded) { (load_for_one_node(loaded, path_), ...); }, kernels_);
}

void Launcher::span_nodes(GpuInterface& gpu) {
  std::apply([&](auto&... loaded) { (load_across_nodes(loaded, path_, gpu), ...); }, kernels_);
  spans_nodes_ = true;
}

void Launcher::launch(const protocol::GroupContext& context, const backend::Task& task,
                      int max_blocks, StreamOrder::Choice where) const {
  const auto launch_stage = [&]<typename Stage>(Stage, const Stage::Args& args, auto work) {
    const auto& loaded = std::get<Loaded<Stage>>(kernels_);
    const auto launch_with = [&](auto given) {
      given.captured = where.captured;
      launch_kernel(choose(loaded, context.masks, args), blocks_for(work, max_blocks, sms_),
                    where.stream, &given, &args);
    };
    if (spans_nodes_) {
      launch_with(Stage::template Context<AcrossNodes>::of(context));
    } else {  // These variants change a context's code, and not its members.
      static_assert(sizeof(protocol::Context<OneNode>) ==
                    sizeof(protocol::Context<Unmasked<Quantization::kNone>>));
      launch_with(Stage::template Context<OneNode>::of(context));
    }
  };
  std::visit([&](const auto& args) { stage::for_each(context, args, launch_stage); }, task);
}

}  // namespace shuttle::cuda_backend
