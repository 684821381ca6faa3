// What one rank passes to a fetch of weights or a return of gradients, and must get from it.
#pragma once

#include <cstdint>
#include <vector>

#include "schedule/reference.hpp"
#include "support/balance_reference.hpp"

namespace shuttle::test::schedule {

class ExpertReference {
 public:
  ExpertReference(const BalanceCase& plan, const Call& call, int rank)
      : plan_(plan), call_(call), rank_(rank) {}

  /// The weights of this rank's experts, or their gradients here.
  [[nodiscard]] Words own() const {
    return table(local_experts(), 0, [&](int expert, int i) { return value(expert, rank_, i); });
  }
  [[nodiscard]] Words fetched() const {
    return table(slots(), 0,
                 [&](int expert, int i) { return value(expert, plan_.spec.owner(expert), i); });
  }
  [[nodiscard]] Words slot_gradients() const {
    return table(slots(), kPoisoned, [&](int expert, int i) { return value(expert, rank_, i); });
  }
  [[nodiscard]] Words sums() const {
    return table(local_experts(), 0, [&](int expert, int i) {
      int total = call_.extras ? value(expert, rank_, i) : 0;
      for (int slot = 0; slot < std::ssize(plan_.slot_experts); ++slot) {
        if (plan_.slot_experts[slot] == expert)
          total += value(expert, slot / plan_.spec.replicas, i);
      }
      return total;
    });
  }

 private:
  [[nodiscard]] std::vector<int> local_experts() const { return plan_.spec.experts_of(rank_); }
  [[nodiscard]] std::vector<int> slots() const {
    const auto first = plan_.slot_experts.begin() + rank_ * plan_.spec.replicas;
    return {first, first + plan_.spec.replicas};
  }

  template <typename At>
  [[nodiscard]] Words table(const std::vector<int>& experts, std::int32_t if_empty, At at) const {
    Words words;
    for (const int expert : experts) {
      for (int i = 0; i < call_.hidden; ++i)
        words.push_back(expert < 0 ? if_empty : as_float(at(expert, i)));
    }
    return words;
  }

  /// An element of the copy that `holder` has, from 1 to 65536.
  [[nodiscard]] int value(int expert, int holder, int element) const {
    const std::uint64_t key = (call_.number * 64 + expert) * 64 + holder;
    return 1 + static_cast<int>((Random(key).bits() + 977U * element) % 65536);
  }

  const BalanceCase& plan_;
  const Call& call_;
  int rank_;
};

}  // namespace shuttle::test::schedule
