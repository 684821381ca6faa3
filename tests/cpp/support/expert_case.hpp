// One tensor of the experts under a balance plan: its weights and gradients, and where they end up.
#pragma once

#include <vector>

#include "shuttle/balance.hpp"
#include "support/balance_reference.hpp"
#include "support/bytes.hpp"

namespace shuttle::test {

struct RankExperts {
  Bytes weights;
  Bytes slots;
  Bytes slot_gradients;  // NaN in empty slots.
  Bytes own_gradients;
  Bytes sums;
};

struct ExpertCase {
  ExpertCase(const BalanceCase& plan, const ExpertShape& of_shape, bool with_own_gradients = true);

  ExpertShape shape;
  std::vector<RankExperts> ranks;
};

}  // namespace shuttle::test
