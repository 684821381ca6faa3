// The low-latency calls on tensors. Each checks its inputs, allocates its results and launches.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "runtime/calls/framework.hpp"

namespace shuttle::runtime {

/// A `LowLatencyHandle` whose memory is a tensor.
struct LowLatencyTensorHandle {
  Object routes = nullptr;
  std::int64_t tokens = 0;
  int max_tokens = 0;
  int experts = 0;
  int topk = 0;
};

/// What is left of a call that only sent: its ticket, and the tensors that its receive will touch.
struct PendingReceive {
  Ticket ticket = Ticket::kNone;
  std::array<TensorRef, 9> touched{};
};

struct LowLatencyDispatchRequest {
  Object x = nullptr;
  Object ids = nullptr;
  int experts = 0;
  int max_tokens = 0;
  Quantization quantization = Quantization::kNone;
  Object total_counts = nullptr;
  Object waits = nullptr;
  Object global_scale = nullptr;
  std::optional<ScaleLayout> scale_layout{};
  Object scales = nullptr;
  Object token_scales = nullptr;
};

struct LowLatencyDispatchResult {
  TensorRef x;
  TensorRef scales;
  TensorRef token_scales;
  TensorRef counts;
  TensorRef source_tokens;
  TensorRef runs;
  LowLatencyTensorHandle handle;
  PendingReceive pending;
};

LowLatencyDispatchResult low_latency_dispatch(const TensorCall& call,
                                              const LowLatencyDispatchRequest& request);

/// A `Gate` whose counters are a tensor.
struct GateRequest {
  Object counters = nullptr;
  Gate gate;
};

struct LowLatencyCombineRequest {
  Object x = nullptr;
  Object weights = nullptr;
  Object ids = nullptr;
  Object out = nullptr;
  Object waits = nullptr;
  Quantization quantization = Quantization::kNone;
  bool marks_incomplete = false;
  std::optional<GateRequest> gate{};
};

struct LowLatencyCombineResult {
  TensorRef x;
  TensorRef incomplete;
  PendingReceive pending;
};

LowLatencyCombineResult low_latency_combine(const TensorCall& call,
                                            const LowLatencyCombineRequest& request,
                                            const LowLatencyTensorHandle& handle);

/// Into `out`, or else into a new tensor.
TensorRef read_masks(const TensorCall& call, Object out);

}  // namespace shuttle::runtime
