#include "support/expert_case.hpp"

#include <algorithm>

#include "support/values.hpp"

namespace shuttle::test {

ExpertCase::ExpertCase(const BalanceCase& plan, const ExpertShape& of_shape,
                       bool with_own_gradients)
    : shape(of_shape), ranks(plan.spec.ranks()) {
  const BalanceSpec& spec = plan.spec;
  const FloatFormat format = FloatFormat::of(shape.type);
  const auto elements = static_cast<int>(shape.elements);
  const int bytes = elements * format.bytes();
  const auto append = [](Bytes& to, const Bytes& more) {
    to.insert(to.end(), more.begin(), more.end());
  };
  for (RankExperts& rank : ranks) {
    rank.slots.resize(spec.replicas * bytes);
    rank.slot_gradients.resize(spec.replicas * bytes, std::byte{0xff});
  }
  std::vector<std::vector<int>> replicas(spec.experts);  // As indices of `slot_experts`.
  for (int index = 0; index < std::ssize(plan.slot_experts); ++index) {
    if (plan.slot_experts[index] >= 0) replicas[plan.slot_experts[index]].push_back(index);
  }

  Random random(~spec.seed);
  for (int expert = 0; expert < spec.experts; ++expert) {
    RankExperts& owner = ranks[spec.owner(expert)];
    const Bytes weights = random_bytes(random, bytes);
    append(owner.weights, weights);
    Sum total(shape.type, elements);
    if (with_own_gradients) {
      const Bytes gradient = random_values(random, format, elements);
      append(owner.own_gradients, gradient);
      total.add(gradient, 0);
    }
    // Across nodes the replicas' gradients have a sum, and a rounding, of their own.
    const bool spans_nodes = spec.ranks_per_node < spec.ranks();
    Sum of_replicas(shape.type, elements);
    for (const int index : replicas[expert]) {
      RankExperts& borrower = ranks[index / spec.replicas];
      const int offset = index % spec.replicas * bytes;
      const Bytes gradient = random_values(random, format, elements);
      std::ranges::copy(weights, borrower.slots.begin() + offset);
      std::ranges::copy(gradient, borrower.slot_gradients.begin() + offset);
      (spans_nodes ? of_replicas : total).add(gradient, 0);
    }
    if (spans_nodes) total.add(of_replicas.rounded(), 0);
    append(owner.sums, total.rounded());
  }
}

}  // namespace shuttle::test
