// Takes the CUDA back end's place in a build without nvcc.
#include "backend/cuda/executor.hpp"
#include "backend/cuda/gpus.hpp"
#include "backend/cuda/nvtx.hpp"
#include "common/failure.hpp"

namespace shuttle::cuda_backend {
namespace {

[[noreturn]] void refuse() {
  throw Failure("this build of Shuttle has no CUDA back end",
                "build it again with nvcc on the PATH, or set SHUTTLE_BACKEND=cpu");
}

}  // namespace

NvtxRange::NvtxRange(const char* /*name*/) {}
NvtxRange::~NvtxRange() = default;

bool available() { return false; }

std::vector<Gpu> find_gpus() { refuse(); }

std::optional<transport::Clique> usable_clique() { refuse(); }

// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one keeps it.
std::shared_ptr<void> released_when_idle(std::shared_ptr<void> /*memory*/) { refuse(); }

CUstream_st* create_stream(int /*priority*/) { refuse(); }

std::unique_ptr<backend::Executor> make_executor(CUstream_st* /*stream*/, bool /*force_vectors*/) {
  refuse();
}

}  // namespace shuttle::cuda_backend
