// Draws the inputs of plans and combines, and computes their results.
#include "support/reference.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "support/values.hpp"

namespace shuttle::test {
namespace {

using std::int64_t;

// Routing.

RankRouting draw_routes(const RoutingSpec& spec, int tokens, Random& random) {
  RankRouting mine;
  mine.tokens_per_rank.resize(spec.ranks());
  mine.tokens_per_expert.resize(spec.experts);
  mine.tokens_per_node.resize(spec.nodes());
  const std::vector<int> only = spec.only_to ? spec.experts_of(*spec.only_to) : std::vector<int>();
  for (int token = 0; token < tokens; ++token) {
    std::vector<bool> named(spec.ranks());
    for (int slot = 0; slot < spec.topk; ++slot) {
      if (random.percent(spec.none_percent)) {
        mine.ids.push_back(-1);
        continue;
      }
      const int last = spec.experts - 1;
      const int drawn = random.percent(spec.hot_percent) ? last : random.between(0, last);
      const int expert = only.empty() ? drawn : only[(token + slot) % only.size()];
      mine.ids.push_back(expert);
      ++mine.tokens_per_expert[expert];
      named[spec.owner(expert)] = true;
    }
    for (int rank = 0; rank < spec.ranks(); ++rank) {
      const bool goes = spec.route_by == RouteBy::kOwnMask ? random.percent(50) : named[rank];
      mine.token_in_rank.push_back(goes ? 1 : 0);
      mine.tokens_per_rank[rank] += goes ? 1 : 0;
    }
    for (int node = 0; node < spec.nodes(); ++node) {
      const auto hosts = row_of(mine.token_in_rank, token * spec.nodes() + node, spec.node_size());
      mine.tokens_per_node[node] += std::ranges::max(hosts);
    }
  }
  mine.kept_ids = mine.ids;
  mine.kept_in_rank = mine.token_in_rank;
  return mine;
}

void receive(RoutingCase& routing, int rank) {
  const RoutingSpec& spec = routing.spec;
  RankRouting& mine = routing.ranks[rank];
  mine.rows.clear();
  mine.counts.clear();
  std::map<int64_t, std::vector<Row>> rows_by_expert;
  std::map<int64_t, int> slots_by_expert;
  for (int source = 0; source < spec.ranks(); ++source) {
    for (int token = 0; token < spec.tokens[source]; ++token) {
      if (!routing.reaches(source, token, rank)) continue;
      if (!spec.expert_major()) mine.rows.push_back({source, token});
      for (const int64_t id : routing.kept_ids(source, token)) {
        if (spec.owner(id) != rank) continue;
        ++slots_by_expert[id];
        std::vector<Row>& rows = rows_by_expert[id];
        if (!rows.empty() && rows.back().source == source && rows.back().token == token) continue;
        rows.push_back({source, token, static_cast<int>(id)});
      }
    }
  }
  for (const int expert : spec.experts_of(rank)) {
    const std::vector<Row>& rows = rows_by_expert[expert];
    mine.counts.push_back(spec.expert_major() ? static_cast<int>(rows.size())
                                              : slots_by_expert[expert]);
    if (!spec.expert_major()) continue;
    mine.rows.insert(mine.rows.end(), rows.begin(), rows.end());
    while (mine.rows.size() % spec.alignment != 0) mine.rows.emplace_back();
  }
  mine.rows_held = std::ssize(mine.rows) + spec.spare_rows.value_or(0);
}

/// Takes from a row's token the choice that gave it that row on `rank`.
void drop(RoutingCase& routing, int rank, const Row& row) {
  const RoutingSpec& spec = routing.spec;
  RankRouting& theirs = routing.ranks[row.source];
  bool stays = false;
  for (int64_t& id : std::span(theirs.kept_ids).subspan(row.token * spec.topk, spec.topk)) {
    if (spec.owner(id) != rank) continue;
    if (!spec.expert_major() || id == row.expert) id = -1;
    stays |= id >= 0;
  }
  theirs.kept_in_rank[row.token * spec.ranks() + rank] = stays ? 1 : 0;
  routing.overflowed = true;
}

void receive_within(RoutingCase& routing, int rank, int room_percent) {
  RankRouting& mine = routing.ranks[rank];
  const int64_t max_rows = std::ssize(mine.rows) * room_percent / 100;
  for (int64_t i = max_rows - max_rows % routing.spec.alignment; i < std::ssize(mine.rows); ++i) {
    if (mine.rows[i].source >= 0) drop(routing, rank, mine.rows[i]);
  }
  receive(routing, rank);
  mine.rows_held = max_rows;
}

// Combine.

RankCombine draw_combine(const RoutingCase& routing, const CombineSpec& spec, int rank,
                         Random& random) {
  const FloatFormat format = FloatFormat::of(spec.type);
  const RankRouting& routes = routing.ranks[rank];
  const int64_t row_bytes = int64_t{spec.hidden} * format.bytes();
  const int64_t columns = routing.spec.expert_major() ? 1 : routing.spec.topk;
  RankCombine mine;
  mine.x = random_values(random, format, routes.rows_held * spec.hidden);
  mine.weights = random_weights(random, routes.rows_held * columns);
  mine.factors = spec.factors ? random_weights(random, routes.rows_held)
                              : std::vector<float>(routes.rows_held, 1);
  for (int64_t i = 0; i < routes.rows_held; ++i) {
    if (i < std::ssize(routes.rows) && routes.rows[i].source >= 0) continue;
    std::memset(&mine.x[i * row_bytes], 0xff, row_bytes);
    mine.factors[i] = std::numeric_limits<float>::quiet_NaN();
    std::fill_n(&mine.weights[i * columns], columns, std::numeric_limits<float>::quiet_NaN());
  }
  const int64_t elements = int64_t{routing.spec.tokens[rank]} * spec.hidden;
  if (spec.first_bias) mine.first_bias = random_values(random, format, elements);
  if (spec.second_bias) mine.second_bias = random_values(random, format, elements);
  return mine;
}

/// Works out what comes back to each token.
class Reducer {
 public:
  Reducer(const RoutingCase& routing, const CombineCase& combine)
      : routing_(routing), combine_(combine), row_numbers_(routing.ranks.size()) {
    for (int target = 0; target < routing.spec.ranks(); ++target) {
      int number = 0;
      for (const Row& row : routing.ranks[target].rows) {
        row_numbers_[target][{row.source, row.token, row.expert}] = number++;
      }
    }
  }

  /// Returns the token's row, and adds to its `weights`.
  [[nodiscard]] Bytes reduce(int rank, int token, std::span<float> weights) const {
    Sum sum(combine_.spec.type, combine_.spec.hidden);
    if (combine_.spec.first_bias) sum.add(combine_.ranks[rank].first_bias, token);
    if (combine_.spec.second_bias) sum.add(combine_.ranks[rank].second_bias, token);
    if (combine_.spec.partial_sums == PartialSums::kNone && routing_.spec.expert_major()) {
      add_experts(rank, token, sum, weights);
      return sum.rounded();
    }
    if (routing_.spec.nodes() == 1 || combine_.spec.partial_sums != PartialSums::kAll) {
      add_ranks(0, routing_.spec.ranks(), rank, token, sum, weights);
      return sum.rounded();
    }
    for (const int node :
         in_order(rank, token, 0, routing_.spec.nodes(), routing_.spec.node_size())) {
      Sum part(combine_.spec.type, combine_.spec.hidden);
      std::vector<float> part_weights(weights.size());
      const int size = routing_.spec.node_size();
      if (!add_ranks(node * size, size, rank, token, part, part_weights)) continue;
      sum.add(part.rounded(), 0);
      for (std::size_t slot = 0; slot < weights.size(); ++slot) weights[slot] += part_weights[slot];
    }
    return sum.rounded();
  }

 private:
  /// `count` groups of `size` ranks each, from group `first` on, as a token's sum takes them.
  [[nodiscard]] std::vector<int> in_order(int rank, int token, int first, int count,
                                          int size) const {
    std::map<int, int> last_slots;
    const auto ids = row_of(routing_.ranks[rank].ids, token, routing_.spec.topk);
    for (int slot = 0; slot < routing_.spec.topk && combine_.spec.by_slot; ++slot) {
      const int target = routing_.spec.owner(ids[slot]);
      if (target >= 0) last_slots[target / size] = slot;
    }
    std::vector<int> groups(count);
    std::iota(groups.begin(), groups.end(), first);
    std::ranges::sort(groups, {}, [&](int group) { return std::pair(last_slots[group], group); });
    return groups;
  }

  /// Adds each of a token's distinct expert-major rows, at the last slot that names it.
  void add_experts(int rank, int token, Sum& sum, std::span<float> weights) const {
    const auto ids = routing_.kept_ids(rank, token);
    for (int slot = 0; slot < routing_.spec.topk; ++slot) {
      if (ids[slot] < 0) continue;
      const int target = routing_.spec.owner(ids[slot]);
      const RankCombine& theirs = combine_.ranks[target];
      const int row = row_numbers_[target].at({rank, token, static_cast<int>(ids[slot])});
      weights[slot] = theirs.weights[row];
      if (std::ranges::count(ids.subspan(slot), ids[slot]) == 1)
        sum.add(theirs.x, row, theirs.factors[row]);
    }
  }

  /// Adds what `count` ranks from `first` on hold for a token, and says whether there is any.
  bool add_ranks(int first, int count, int rank, int token, Sum& sum,
                 std::span<float> weights) const {
    const RoutingSpec& spec = routing_.spec;
    bool any = false;
    for (const int target : in_order(rank, token, first, count, 1)) {
      if (!routing_.reaches(rank, token, target)) continue;
      any = true;
      if (spec.expert_major()) {
        sum.add(fold(target, rank, token, weights), 0);
        continue;
      }
      const int row = row_numbers_[target].at({rank, token, -1});
      const float factor = combine_.ranks[target].factors[row];
      if (combine_.spec.factors && combine_.spec.partial_sums != PartialSums::kNone) {
        Sum product(combine_.spec.type, combine_.spec.hidden);
        product.add(combine_.ranks[target].x, row, factor);
        sum.add(product.rounded(), 0);
      } else {
        sum.add(combine_.ranks[target].x, row, factor);
      }
      const auto theirs = row_of(combine_.ranks[target].weights, row, spec.topk);
      for (std::size_t slot = 0; slot < weights.size(); ++slot) weights[slot] += theirs[slot];
    }
    return any;
  }

  /// The rounded sum of a token's distinct expert-major rows on `target`, in the order of its
  /// slots.
  [[nodiscard]] Bytes fold(int target, int rank, int token, std::span<float> weights) const {
    Sum sum(combine_.spec.type, combine_.spec.hidden);
    const auto ids = routing_.kept_ids(rank, token);
    for (int slot = 0; slot < routing_.spec.topk; ++slot) {
      if (routing_.spec.owner(ids[slot]) != target) continue;
      const int row = row_numbers_[target].at({rank, token, static_cast<int>(ids[slot])});
      weights[slot] = combine_.ranks[target].weights[row];
      if (std::ranges::count(ids.first(slot), ids[slot]) == 0)
        sum.add(combine_.ranks[target].x, row, combine_.ranks[target].factors[row]);
    }
    return sum.rounded();
  }

  const RoutingCase& routing_;
  const CombineCase& combine_;
  std::vector<std::map<std::tuple<int, int, int>, int>> row_numbers_;
};

}  // namespace

Bytes pack_ids(const std::vector<int64_t>& ids, Type type) {
  if (type == Type::kInt64) return to_bytes(ids);
  return to_bytes(std::vector<std::int32_t>(ids.begin(), ids.end()));
}

std::vector<int> RoutingSpec::experts_of(int rank) const {
  std::vector<int> own;
  for (int expert = 0; expert < experts; ++expert) {
    if (owner(expert) == rank) own.push_back(expert);
  }
  return own;
}

RoutingCase::RoutingCase(RoutingSpec routing) : spec(std::move(routing)) {
  Random random(spec.seed);
  for (const int tokens : spec.tokens) ranks.push_back(draw_routes(spec, tokens, random));
  for (int rank = 0; rank < spec.ranks(); ++rank) {
    receive(*this, rank);
    if (spec.drops(rank)) receive_within(*this, rank, spec.room_percent[rank].value_or(0));
  }
  std::vector<std::int32_t> sent(spec.ranks());
  for (const RankRouting& source : ranks) {
    for (std::size_t i = 0; i < source.kept_in_rank.size(); ++i)
      sent[i % spec.ranks()] += source.kept_in_rank[i];
    source_ends.insert(source_ends.end(), sent.begin(), sent.end());
  }
}

CombineCase::CombineCase(const RoutingCase& routing, const CombineSpec& combine) : spec(combine) {
  Random random(spec.seed);
  for (int rank = 0; rank < routing.spec.ranks(); ++rank) {
    ranks.push_back(draw_combine(routing, spec, rank, random));
  }
  const Reducer reducer(routing, *this);
  for (int rank = 0; rank < routing.spec.ranks(); ++rank) {
    RankCombine& mine = ranks[rank];
    for (int token = 0; token < routing.spec.tokens[rank]; ++token) {
      std::vector<float> weights(routing.spec.topk);
      const Bytes row = reducer.reduce(rank, token, weights);
      mine.x_out.insert(mine.x_out.end(), row.begin(), row.end());
      if (spec.weights)
        mine.weights_out.insert(mine.weights_out.end(), weights.begin(), weights.end());
    }
  }
}

}  // namespace shuttle::test
