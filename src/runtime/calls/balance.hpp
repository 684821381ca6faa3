// A balance plan and its two transfers, on tensors. Each checks its inputs, allocates its results
// and launches.
#pragma once

#include <cstdint>

#include "runtime/calls/framework.hpp"

namespace shuttle::runtime {

/// As in `BalanceOutput`.
struct BalanceResult {
  TensorRef memory;
  TensorRef ids;
  TensorRef experts;
  TensorRef rows_before;
  TensorRef rows_after;
};

/// `input` lacks its ids and tokens.
BalanceResult plan_balance(const TensorCall& call, Object ids, BalanceInput input);

/// A `Balance` whose memory is a tensor.
struct TensorBalance {
  Object memory = nullptr;
  int experts = 0;
  int replicas = 0;
};

/// `own` is [local experts, elements]. The slots are allocated unless there is an `out`.
TensorRef fetch_weights(const TensorCall& call, const TensorBalance& balance, Object own,
                        Object out, bool backward);

/// `own` may be left out.
TensorRef return_gradients(const TensorCall& call, const TensorBalance& balance, Object slots,
                           Object own);

}  // namespace shuttle::runtime
