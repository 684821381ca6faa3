// Draws the inputs of throughput dispatches, and computes their results.
#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "support/reference.hpp"
#include "support/values.hpp"
#include "support/wire_formats.hpp"

namespace shuttle::test {
namespace {

using std::int64_t;

// With these, every partial sum of a dot product of up to 33,000 channels is an integer below 2^24.
// So it is exact in FP32, in any order.
constexpr int kLargestGradient = 127;
constexpr int kLargestCombined = 4;

/// The bytes from the start of an array of scales to one of them.
int64_t scale_offset(const ScaleSpec& scales, int tokens, int token, int column) {
  return (token * scales.row_stride() + column * scales.column_stride(tokens)) *
         size_of(scales.type);
}

Bytes draw_payload(const DispatchSpec& spec, int tokens, Random& random) {
  const int64_t count = int64_t{tokens} * spec.hidden;
  const FloatFormat format = FloatFormat::of(spec.type);
  if (std::ranges::any_of(spec.outputs, &OutputSpec::factors))
    return random_integers(random, format, count, kLargestGradient);
  if (spec.quantization == Quantization::kNone)
    return random_bytes(random, count * size_of(spec.type));

  auto codes = from_bytes<std::uint16_t>(random_groups(random, count, spec.quantization));
  const int group = group_of(spec.quantization);
  for (int64_t start = 0; start < count; start += group) {
    if (!random.percent(10)) continue;
    const std::uint32_t infinity = format.infinity();
    const std::uint32_t size = random.pick({infinity - 1, infinity, infinity + 1});
    const std::uint32_t sign = random.pick({0U, format.sign()});
    codes[start + random.between(0, group - 1)] = sign | size;
  }
  return to_bytes(codes);
}

RankDispatch draw_dispatch(const DispatchSpec& spec, int tokens, int topk, Random& random) {
  RankDispatch mine;
  mine.x = draw_payload(spec, tokens, random);
  mine.weights = random_weights(random, int64_t{tokens} * topk);
  if (spec.quantization == Quantization::kNvFp4) mine.global_scale = random_global_scale(random);
  if (spec.scales && tokens > 0) {
    const int64_t last = scale_offset(*spec.scales, tokens, tokens - 1, spec.scales->columns - 1);
    mine.scales = random_bytes(random, last + size_of(spec.scales->type));
  }
  return mine;
}

/// A token as it arrives.
struct Payload {
  Bytes x;
  Bytes scales;
};

Payload payload_of(const DispatchSpec& spec, const RankDispatch& source, int tokens, int token) {
  const auto row = row_of(source.x, token, int64_t{spec.hidden} * size_of(spec.type));
  if (spec.quantization != Quantization::kNone) {
    const auto quantized = quantize(decode_all(FloatFormat::of(spec.type), row), spec.quantization,
                                    source.global_scale);
    return {quantized.values, to_bytes(quantized.scales)};
  }
  Payload payload{{row.begin(), row.end()}, {}};
  for (int column = 0; spec.scales && column < spec.scales->columns; ++column) {
    const auto scale = source.scales.begin() + scale_offset(*spec.scales, tokens, token, column);
    payload.scales.insert(payload.scales.end(), scale, scale + spec.scale_bytes());
  }
  return payload;
}

int64_t rows_written(const RoutingCase& routing, const DispatchSpec& spec, int rank) {
  const RankRouting& mine = routing.ranks[rank];
  return spec.output(rank).clear_spare_rows ? mine.rows_held : std::ssize(mine.rows);
}

void deliver_payload(const RoutingCase& routing, const std::vector<std::vector<Payload>>& payloads,
                     DispatchCase& dispatch, int rank) {
  const DispatchSpec& spec = dispatch.spec;
  const std::vector<Row>& rows = routing.ranks[rank].rows;
  const int64_t scale_row_bytes = int64_t{spec.scale_columns()} * spec.scale_bytes();
  RankDispatch& mine = dispatch.ranks[rank];
  mine.x_out.resize(rows_written(routing, spec, rank) * spec.row_bytes());
  mine.scales_out.resize(rows_written(routing, spec, rank) * scale_row_bytes);
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (rows[i].source < 0) continue;
    const Payload& payload = payloads[rows[i].source][rows[i].token];
    std::ranges::copy(payload.x, mine.x_out.begin() + i * spec.row_bytes());
    std::ranges::copy(payload.scales, mine.scales_out.begin() + i * scale_row_bytes);
  }
}

/// Draws a rank's factors and its combine's input, and applies them to the rows that it received.
void apply_factors(const RoutingCase& routing, DispatchCase& dispatch, int rank, Random& random) {
  const DispatchSpec& spec = dispatch.spec;
  const FloatFormat format = FloatFormat::of(spec.type);
  const RankRouting& routes = routing.ranks[rank];
  const int64_t row_bytes = spec.row_bytes();
  RankDispatch& mine = dispatch.ranks[rank];
  mine.factors = random_weights(random, routes.rows_held);
  mine.combined_rows =
      random_integers(random, format, routes.rows_held * spec.hidden, kLargestCombined);
  mine.gradients_out.resize(rows_written(routing, spec, rank));
  for (int64_t i = 0; i < routes.rows_held; ++i) {
    if (i >= std::ssize(routes.rows) || routes.rows[i].source < 0) {
      mine.factors[i] = std::numeric_limits<float>::quiet_NaN();
      std::memset(&mine.combined_rows[i * row_bytes], 0xff, row_bytes);
      continue;
    }
    const std::vector<float> arrived = decode_all(format, row_of(mine.x_out, i, row_bytes));
    const std::vector<float> other = decode_all(format, row_of(mine.combined_rows, i, row_bytes));
    mine.gradients_out[i] = std::inner_product(arrived.begin(), arrived.end(), other.begin(), 0.0F);
    Sum product(spec.type, spec.hidden);
    product.add(mine.x_out, i, mine.factors[i]);
    std::ranges::copy(product.rounded(), mine.x_out.begin() + i * row_bytes);
  }
  if (spec.output(rank).gradients) return;
  mine.combined_rows.clear();
  mine.gradients_out.clear();
}

void deliver_slots(const RoutingCase& routing, DispatchCase& dispatch, int rank) {
  const RoutingSpec& spec = routing.spec;
  const std::vector<int> experts = spec.experts_of(rank);
  RankDispatch& mine = dispatch.ranks[rank];
  std::vector<Row> rows = routing.ranks[rank].rows;
  rows.resize(routing.ranks[rank].rows_held);
  for (const Row& row : rows) {
    float total = 0;
    for (int slot = 0; slot < spec.topk; ++slot) {
      const int64_t id = row.source < 0 ? -1 : routing.kept_ids(row.source, row.token)[slot];
      const bool here = spec.owner(id) == rank;
      const float weight =
          here ? row_of(dispatch.ranks[row.source].weights, row.token, spec.topk)[slot] : 0;
      if (id == row.expert) total += weight;
      if (spec.expert_major()) continue;
      mine.ids_out.push_back(here ? id - experts.front() : -1);
      mine.weights_out.push_back(weight);
    }
    if (spec.expert_major()) mine.weights_out.push_back(total);
    mine.sources_out.push_back(row.token);
  }
  if (!dispatch.spec.ids) mine.ids_out.clear();
  if (!dispatch.spec.weights) mine.weights_out.clear();
  if (!dispatch.spec.sources) mine.sources_out.clear();
}

}  // namespace

int64_t DispatchSpec::row_bytes() const {
  if (quantization != Quantization::kNone) return value_bytes(hidden, quantization);
  return int64_t{hidden} * size_of(type);
}

int DispatchSpec::scale_columns() const {
  return scales ? scales->columns : scale_words(hidden, quantization);
}

DispatchCase::DispatchCase(const RoutingCase& routing, DispatchSpec dispatch)
    : spec(std::move(dispatch)) {
  Random random(spec.seed);
  std::vector<std::vector<Payload>> payloads;
  for (const int tokens : routing.spec.tokens) {
    ranks.push_back(draw_dispatch(spec, tokens, routing.spec.topk, random));
    std::vector<Payload>& sent = payloads.emplace_back(tokens);
    for (int token = 0; token < tokens; ++token)
      sent[token] = payload_of(spec, ranks.back(), tokens, token);
  }
  for (int rank = 0; rank < routing.spec.ranks(); ++rank) {
    deliver_payload(routing, payloads, *this, rank);
    if (spec.output(rank).factors) apply_factors(routing, *this, rank, random);
    deliver_slots(routing, *this, rank);
  }
}

}  // namespace shuttle::test
