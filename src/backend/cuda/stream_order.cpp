// All that a launch asks of CUDA goes straight to the driver, to which the runtime would pass it.
#include "backend/cuda/stream_order.hpp"

#include "backend/cuda/executor.hpp"
#include "backend/cuda/owned.hpp"

namespace shuttle::cuda_backend {
namespace {

using transport::Device;
using transport::require;

constexpr const char* kFinishCalls = "finish the calls on the GPU";
constexpr const char* kOrderStreams = "order two streams";

std::shared_ptr<CUevent_st> make_event(const Device& device) {
  cudaEvent_t event = nullptr;
  require(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return own(device, event, cudaEventDestroy);
}

bool ended(CUresult query) {
  if (query == CUDA_ERROR_NOT_READY) return false;
  require(query, kFinishCalls);
  return true;
}

}  // namespace

CUstream_st* create_stream(int priority) {
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority),
          "create a stream");
  return stream;
}

std::shared_ptr<CUstream_st> make_stream(const Device& device) {
  int highest = 0;
  require(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "query stream priorities");
  return own(device, create_stream(highest), cudaStreamDestroy);
}

bool is_idle(CUstream stream) { return ended(transport::driver().cuStreamQuery(stream)); }

StreamOrder::StreamOrder(const Device& device, CUstream given)
    : stream_(given == nullptr ? make_stream(device)
                               : std::shared_ptr<CUstream_st>(given, [](CUstream /*callers*/) {})),
      chain_event_(make_event(device)),
      last_inline_end_(make_event(device)) {}

bool StreamOrder::is_capturing(CUstream stream) const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  require(driver_.cuStreamIsCapturing(stream, &status), "query a stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

StreamOrder::Choice StreamOrder::begin(const Launch& launch, std::optional<bool> capturing) {
  const auto caller_captures = [&] { return capturing ? *capturing : is_capturing(launch.stream); };
  const bool runs_inline =
      launch.after == nullptr && launch.wait && !caller_captures() && stream_is_idle();
  CUstream chosen = runs_inline ? launch.stream : stream();
  used_ |= chosen == stream();
  if (launch.after != nullptr) {
    require(driver_.cuStreamWaitEvent(chosen, launch.after, 0), "wait for the given event");
  } else {
    chain(launch.stream, chosen);
  }
  // Whoever replays a graph orders it with the other calls.
  if (!runs_inline && is_capturing(chosen)) return {chosen, true};
  // CU_STREAM_PER_THREAD names another stream in each thread.
  if (last_inline_stream_ && (last_inline_stream_ != chosen || chosen == CU_STREAM_PER_THREAD)) {
    require(driver_.cuStreamWaitEvent(chosen, last_inline_end_.get(), 0), kOrderStreams);
    last_inline_stream_.reset();
  }
  return {chosen, false};
}

void StreamOrder::end(const Launch& launch, CUstream chosen) {
  if (launch.done != nullptr) {
    require(driver_.cuEventRecord(launch.done, chosen), "record the given event");
  }
  if (chosen != stream()) {
    require(driver_.cuEventRecord(last_inline_end_.get(), chosen), kOrderStreams);
    last_inline_stream_ = chosen;
  } else if (launch.wait) {
    chain(stream(), launch.stream);
  }
}

bool StreamOrder::idle() const {
  return ended(driver_.cuEventQuery(last_inline_end_.get())) && is_idle(stream());
}

void StreamOrder::synchronize() const {
  require(cudaEventSynchronize(last_inline_end_.get()), kFinishCalls);
  require(cudaStreamSynchronize(stream()), kFinishCalls);
}

void StreamOrder::drain() const noexcept {
  cudaEventSynchronize(last_inline_end_.get());
  cudaStreamSynchronize(stream());
}

/// Asking CUDA takes half as long as a launch.
bool StreamOrder::stream_is_idle() {
  if (used_ || shared_) used_ = !is_idle(stream());
  return !used_;
}

void StreamOrder::chain(CUstream leader, CUstream follower) const {
  if (leader == follower) return;
  require(driver_.cuEventRecord(chain_event_.get(), leader), kOrderStreams);
  require(driver_.cuStreamWaitEvent(follower, chain_event_.get(), 0), kOrderStreams);
}

}  // namespace shuttle::cuda_backend
