// Allocation and copies, with CUDA or without.
#include "support/device.hpp"

#include <atomic>
#include <cstring>
#include <new>
#include <stdexcept>

#ifdef SHUTTLE_TESTS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace shuttle::test {
namespace {

#ifdef SHUTTLE_TESTS_CUDA

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::shared_ptr<CUstream_st> make_gpu_stream() {
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

std::shared_ptr<void> allocate_on_gpu(std::size_t bytes) {
  void* memory = nullptr;
  require(cudaMalloc(&memory, bytes));
  return {memory, cudaFree};
}

void copy_on_gpu(void* to, const void* from, std::size_t bytes, Stream stream) {
  // First: a copy of pageable memory that has to wait can block the other ranks' threads.
  require(cudaStreamSynchronize(stream));
  require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  require(cudaStreamSynchronize(stream));
}

#else

[[noreturn]] void no_cuda() { throw std::runtime_error("the tests were built without CUDA"); }

std::shared_ptr<CUstream_st> make_gpu_stream() { no_cuda(); }
std::shared_ptr<void> allocate_on_gpu(std::size_t /*bytes*/) { no_cuda(); }
void copy_on_gpu(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/, Stream /*stream*/) {
  no_cuda();
}

#endif

}  // namespace

Device::Device(Backend backend)
    : stream_(backend == Backend::kCuda ? make_gpu_stream() : nullptr) {}

std::shared_ptr<void> Device::allocate(std::size_t bytes) const {
  if (stream_) return allocate_on_gpu(bytes);
  static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ >= kRowAlignment);
  return {::operator new(bytes), [](void* memory) { ::operator delete(memory); }};
}

void Device::upload(void* to, const Bytes& from) const { copy(to, from.data(), from.size()); }

void Device::release(std::uint32_t* counter, std::uint32_t value) const {
  if (stream_) return copy(counter, &value, sizeof(value));
  std::atomic_ref(*counter).store(value, std::memory_order_release);
}

Bytes Device::download(const void* from, std::size_t bytes) const {
  Bytes result(bytes);
  copy(result.data(), from, bytes);
  return result;
}

void Device::copy(void* to, const void* from, std::size_t bytes) const {
  if (bytes == 0) return;
  if (stream_) {
    copy_on_gpu(to, from, bytes, stream());
  } else {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace shuttle::test
