// Takes the CUDA back end's place in a build without nvcc.
#include "backend/cuda/add_parts.hpp"
#include "backend/cuda/executor.hpp"
#include "backend/cuda/nvtx.hpp"
#include "common/failure.hpp"

namespace shuttle::gpu {
namespace {

[[noreturn]] void refuse() {
  throw Failure("this build of Shuttle has no CUDA back end",
                "build it again with nvcc on the PATH, or set SHUTTLE_BACKEND=cpu");
}

}  // namespace

Range::Range(const char* /*name*/) {}
Range::~Range() = default;

bool available() { return false; }

CUstream_st* create_stream(int /*priority*/) { refuse(); }

std::unique_ptr<backend::Executor> make_executor(CUstream_st* /*stream*/, bool /*force_vectors*/) {
  refuse();
}

void add_parts(const backend::Parts& /*parts*/, CUstream_st* /*stream*/) { refuse(); }

}  // namespace shuttle::gpu
