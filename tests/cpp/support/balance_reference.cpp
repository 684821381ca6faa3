#include "support/balance_reference.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace shuttle::test {
namespace {

/// The rows that every rank would multiply.
class RowHoldings {
 public:
  RowHoldings(const BalanceSpec& spec, const std::vector<std::vector<std::int64_t>>& ids)
      : spec_(spec), own_(spec.ranks()), borrowed_(spec.ranks()) {
    for (int expert = 0; expert < spec.experts; ++expert) own_[spec.owner(expert)][expert] = {};
    for (int source = 0; source < spec.ranks(); ++source) {
      for (int entry = 0; entry < std::ssize(ids[source]); ++entry) {
        const auto expert = static_cast<int>(ids[source][entry]);
        if (expert < 0) continue;
        Rows& rows = own_[spec.owner(expert)][expert];
        const Row row{source, entry / spec.topk};
        if (rows.empty() || rows.back() != row) rows.push_back(row);
      }
    }
  }

  /// Each rank's, padding included.
  [[nodiscard]] std::vector<std::int64_t> rows() const {
    std::vector<std::int64_t> all(spec_.ranks());
    for (int rank = 0; rank < spec_.ranks(); ++rank) all[rank] = load(rank) * spec_.alignment;
    return all;
  }

  /// Every tie goes to the lowest index.
  void balance_node(int first_rank) {
    std::vector<int> ranks(spec_.ranks_per_node);
    std::iota(ranks.begin(), ranks.end(), first_rank);
    const auto load_of = [this](int rank) { return load(rank); };
    std::int64_t total = 0;
    for (const int rank : ranks) total += load(rank);
    const std::int64_t mean = (total + spec_.ranks_per_node - 1) / spec_.ranks_per_node;

    const std::int64_t most = load(*std::ranges::max_element(ranks, {}, load_of));
    const bool overflows = spec_.max_rows && most * spec_.alignment > *spec_.max_rows;
    const std::int64_t tolerance = overflows ? 0 : mean / 64;

    std::int64_t relief = 0;
    for (int replicas = 1;; ++replicas) {
      const int donor = *std::ranges::max_element(ranks, {}, load_of);
      std::vector<int> takers = ranks;
      std::erase_if(takers, [&](int rank) {
        return std::ssize(borrowed_[rank]) == spec_.replicas || load(rank) >= mean;
      });
      if (load(donor) <= mean + tolerance || takers.empty()) return;
      const int borrower = *std::ranges::min_element(takers, {}, load_of);
      std::int64_t largest = 0;
      for (const auto& [expert, rows] : own_[donor]) largest = std::max(largest, tiles(rows));
      relief += std::min({largest, mean - load(borrower), load(donor) - mean}) * spec_.alignment;
      if (!overflows && relief < replicas * spec_.min_rows) return;
      lend_largest(donor, borrower, mean - load(borrower));
    }
  }

  /// Fills in the case's `physical_ids` and `slot_experts`.
  void name_rows(BalanceCase& plan) const {
    plan.physical_ids = plan.ids;
    plan.slot_experts.assign(spec_.ranks() * spec_.replicas, -1);
    const auto name = [&](int expert, const Rows& rows, int physical_id) {
      for (const auto& [source, token] : rows) {
        for (int entry = token * spec_.topk; entry < (token + 1) * spec_.topk; ++entry) {
          if (plan.ids[source][entry] == expert) plan.physical_ids[source][entry] = physical_id;
        }
      }
    };
    for (int rank = 0; rank < spec_.ranks(); ++rank) {
      const int first_id = rank * spec_.ids_per_rank();
      int local = 0;
      for (const auto& [expert, rows] : own_[rank]) name(expert, rows, first_id + local++);
      int slot = 0;
      for (const auto& [expert, rows] : borrowed_[rank]) {
        plan.slot_experts[rank * spec_.replicas + slot] = expert;
        name(expert, rows, first_id + spec_.first_slot() + slot++);
      }
    }
  }

 private:
  using Row = std::pair<int, int>;  // Its source and its token.
  using Rows = std::vector<Row>;
  using ByExpert = std::map<int, Rows>;

  [[nodiscard]] std::int64_t tiles(const Rows& rows) const {
    return (std::ssize(rows) + spec_.alignment - 1) / spec_.alignment;
  }

  [[nodiscard]] std::int64_t load(int rank) const {
    std::int64_t total = 0;
    for (const auto& [expert, rows] : own_[rank]) total += tiles(rows);
    for (const auto& [expert, rows] : borrowed_[rank]) total += tiles(rows);
    return total;
  }

  /// The borrower takes the expert's last rows.
  void lend_largest(int donor, int borrower, std::int64_t most_tiles) {
    auto& [expert, rows] = *std::ranges::max_element(
        own_[donor], {}, [this](const auto& held) { return tiles(held.second); });
    const std::int64_t kept = std::max<std::int64_t>(tiles(rows) - most_tiles, 0) * spec_.alignment;
    borrowed_[borrower][expert].assign(rows.begin() + kept, rows.end());
    rows.resize(kept);
  }

  const BalanceSpec& spec_;
  std::vector<ByExpert> own_;  // By rank.
  std::vector<ByExpert> borrowed_;
};

}  // namespace

std::vector<int> BalanceSpec::experts_of(int rank) const {
  std::vector<int> local;
  for (int expert = 0; expert < experts; ++expert) {
    if (owner(expert) == rank) local.push_back(expert);
  }
  return local;
}

void BalanceSpec::draw_skew(Random& random) {
  hot_percent = random.pick({0, 30, 70, 90, 100});
  hot_experts = random.pick({1, first_slot(), first_slot(), random.between(1, experts)});
  first_hot = random.percent(50) ? 0 : random.between(0, experts - hot_experts);
  seed = random.bits();
}

BalanceCase::BalanceCase(BalanceSpec from_spec) : spec(std::move(from_spec)) {
  Random random(spec.seed);
  for (const int tokens : spec.tokens) {
    for (std::int64_t& id : ids.emplace_back(tokens * spec.topk)) {
      id = random.percent(spec.hot_percent)
               ? spec.first_hot + random.between(0, spec.hot_experts - 1)
           : random.percent(10) ? -1
                                : random.between(0, spec.experts - 1);
    }
  }
  RowHoldings holdings(spec, ids);
  rows_before = holdings.rows();
  for (int rank = 0; rank < spec.ranks(); rank += spec.ranks_per_node) holdings.balance_node(rank);
  rows_after = holdings.rows();
  holdings.name_rows(*this);
}

}  // namespace shuttle::test
