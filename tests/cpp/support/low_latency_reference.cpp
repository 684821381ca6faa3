// Draws the inputs of low-latency cases, and computes their results.
#include "support/low_latency_reference.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <tuple>
#include <utility>

#include "support/values.hpp"
#include "support/wire_formats.hpp"

namespace shuttle::test {
namespace {

using std::int64_t;

constexpr int64_t kWord = 4;

RoutingSpec by_expert(RoutingSpec spec) {
  spec.order = Order::kExpertMajor;
  return spec;
}

// Dispatch.

/// The bytes of a row's values as they travel.
int64_t sent_bytes(const LowLatencyDispatchSpec& spec) {
  if (spec.quantization == Quantization::kNone) return int64_t{spec.hidden} * size_of(spec.type);
  return value_bytes(spec.hidden, spec.quantization);
}

RankLowLatencyDispatch draw_tokens(Random& random, const LowLatencyDispatchSpec& spec,
                                   int64_t tokens) {
  const Quantization format = spec.quantization;
  if (format == Quantization::kNone) return {random_bytes(random, tokens * sent_bytes(spec))};
  RankLowLatencyDispatch mine{};
  if (random.percent(spec.prequantized_percent)) {
    mine.x = random_bytes(random, tokens * sent_bytes(spec));
    mine.scales = random_bytes(random, tokens * scale_words(spec.hidden, format) * kWord);
  } else {
    mine.x = random_groups(random, tokens * spec.hidden, format);
    if (format == Quantization::kNvFp4) mine.global_scale = random_global_scale(random);
  }
  if (spec.token_scales) mine.token_scales = random_bytes(random, tokens * kWord);
  return mine;
}

QuantizedRow as_sent(const LowLatencyDispatchSpec& spec, const RankLowLatencyDispatch& source,
                     int token) {
  const Quantization format = spec.quantization;
  if (format != Quantization::kNone && !source.scales) {
    const auto row = row_of(source.x, token, int64_t{spec.hidden} * size_of(spec.type));
    return quantize(decode_all(FloatFormat::of(spec.type), row), format,
                    source.global_scale.value_or(0));
  }
  const auto row = row_of(source.x, token, sent_bytes(spec));
  QuantizedRow sent{{row.begin(), row.end()}, {}};
  if (!source.scales) return sent;
  // Whatever the caller had after its last scale, zeros fill the last word.
  sent.scales.resize(scale_words(spec.hidden, format));
  std::memcpy(sent.scales.data(),
              row_of(*source.scales, token, std::ssize(sent.scales) * kWord).data(),
              spec.hidden / group_of(format) * (has_byte_scales(format) ? 1 : kWord));
  return sent;
}

/// The words of a dispatch's output for scales.
class ScaleWords {
 public:
  ScaleWords(const LowLatencyDispatchSpec& spec, int capacity)
      : layout_(spec.scale_layout.value_or(spec.quantization == Quantization::kNvFp4
                                               ? ScaleLayout::kTiled
                                               : ScaleLayout::kColumnMajor)),
        rows_(layout_ == ScaleLayout::kTiled ? (capacity + 127) / 128 * 128 : capacity),
        words_(scale_words(spec.hidden, spec.quantization)) {}

  [[nodiscard]] int64_t per_expert() const { return rows_ * words_; }
  /// Within an expert's.
  [[nodiscard]] int64_t index(int64_t row, int64_t word) const {
    if (layout_ == ScaleLayout::kColumnMajor) return word * rows_ + row;
    if (layout_ == ScaleLayout::kRowMajor) return row * words_ + word;
    return ((row / 128 * words_ + word) * 32 + row % 32) * 4 + row % 128 / 32;
  }

 private:
  ScaleLayout layout_;
  int64_t rows_;
  int64_t words_;
};

std::vector<int64_t> runs_of(const LowLatencyRouting& routing, int rank) {
  const RankRouting& mine = routing.ranks[rank];
  std::vector<int64_t> runs;
  std::span<const Row> rest = mine.rows;
  for (const int count : mine.counts) {
    int64_t first = 0;
    for (int source = 0; source < routing.spec.ranks(); ++source) {
      const int64_t length = std::ranges::count(rest.first(count), source, &Row::source);
      runs.push_back(first << 32U | length);
      first += length;
    }
    rest = rest.subspan(count);
  }
  return runs;
}

// Combine.

/// Makes a block of values from 1/256 to 256 into one of the kinds that LogFMT tells apart.
void shape_for_logfmt(Random& random, std::span<float> block) {
  if (random.percent(15)) return;
  const float factor = std::ldexp(1.0F, random.pick({-8, -8, -20, -60}));
  for (float& value : block) value *= factor;
  const int at = random.between(0, static_cast<int>(block.size()) - 1);
  const auto group = block.subspan(at - at % kGroup)
                         .first(std::min<std::size_t>(kGroup, block.size() - (at - at % kGroup)));
  switch (random.between(0, 9)) {
    case 0:
      block[at] = -1;  // The least magnitude that is too large.
      break;
    case 1:
      std::ranges::fill(group, random.pick({0.0F, 0.25F}));  // No range.
      break;
    case 2:
      block[at] = 0;
      break;
    case 3:
      for (float& value : group) value = std::ldexp(value, -random.between(0, 36));
      break;
    default:
      break;
  }
}

Bytes random_rows(Random& random, const LowLatencyCombineSpec& spec, int64_t rows) {
  if (spec.fp8) return random_groups(random, rows * spec.hidden, Quantization::kPlain);
  const FloatFormat format = FloatFormat::of(spec.type);
  Bytes array = random_values(random, format, rows * spec.hidden);
  if (!spec.logfmt) return array;
  std::vector<float> values = decode_all(format, array);
  const int block = logfmt_block(spec.hidden);
  for (int64_t row = 0; row < rows; ++row) {
    for (int start = 0; start < spec.hidden; start += block) {
      shape_for_logfmt(random, std::span(values).subspan(row * spec.hidden + start,
                                                         std::min(block, spec.hidden - start)));
    }
  }
  return encode_all(format, values);
}

std::vector<int64_t> change_ids(Random& random, const std::vector<int64_t>& dispatched, int topk) {
  std::vector<int64_t> ids = dispatched;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    if (random.percent(70)) continue;
    ids[i] =
        random.percent(50) ? -1 : row_of(dispatched, i / topk, topk)[random.between(0, topk - 1)];
  }
  return ids;
}

Bytes spread_rows(const LowLatencyRouting& routing, const LowLatencyCombineCase& combine,
                  int rank) {
  if (routing.rows_held(rank) == 0) return {};
  const int64_t row_bytes = int64_t{combine.spec.hidden} * size_of(combine.spec.type);
  const int64_t stride = row_bytes + int64_t{combine.spec.padding} * size_of(combine.spec.type);
  Bytes x((routing.rows_held(rank) - 1) * stride + row_bytes, std::byte{0xff});
  const std::vector<int>& row_indices = routing.row_indices[rank];
  for (int64_t i = 0; i < std::ssize(row_indices); ++i) {
    std::memcpy(&x[row_indices[i] * stride], &combine.ranks[rank].rows[i * row_bytes], row_bytes);
  }
  return x;
}

struct Term {
  const Bytes* rows;
  int row;
  float weight;
};

/// Rounding keeps order, so the rounded ends of a sum's interval bound the rounded sum.
void add_logfmt_bounds(const std::vector<Term>& terms, const Sum& sum,
                       RankLowLatencyCombine& mine) {
  const FloatFormat format = FloatFormat::of(Type::kBFloat16);
  const int64_t hidden = std::ssize(sum.totals());
  std::vector<float> errors(hidden);
  std::vector<float> sizes(hidden);
  for (const Term& term : terms) {
    const auto values = decode_all(format, row_of(*term.rows, term.row, hidden * format.bytes()));
    const std::vector<float> lost = logfmt_errors(values);
    for (int64_t i = 0; i < hidden; ++i) {
      errors[i] += std::fabs(term.weight) * lost[i];
      sizes[i] += std::fabs(term.weight * values[i]);
    }
  }
  for (int64_t i = 0; i < hidden; ++i) {
    // Once a term differs, the additions in FP32 may round differently too.
    const float slack = errors[i] == 0 ? 0 : errors[i] + sizes[i] * 0x1p-18F;
    mine.least.push_back(format.decode(format.encode(sum.totals()[i] - slack)));
    mine.most.push_back(format.decode(format.encode(sum.totals()[i] + slack)));
  }
}

}  // namespace

LowLatencyRouting::LowLatencyRouting(const RoutingSpec& routing, int spare_tokens)
    : RoutingCase(by_expert(routing)),
      max_tokens(std::max(std::ranges::max(spec.tokens) + spare_tokens, 1)) {
  for (const RankRouting& rank : ranks) {
    std::vector<int>& mine = row_indices.emplace_back();
    for (int expert = 0; expert < std::ssize(rank.counts); ++expert) {
      for (int row = 0; row < rank.counts[expert]; ++row) mine.push_back(expert * capacity() + row);
    }
  }
}

LowLatencyDispatchCase::LowLatencyDispatchCase(const LowLatencyRouting& routing,
                                               const LowLatencyDispatchSpec& dispatch)
    : spec(dispatch) {
  Random random(spec.seed);
  for (const int tokens : routing.spec.tokens) ranks.push_back(draw_tokens(random, spec, tokens));
  solve(routing);
}

void LowLatencyDispatchCase::solve(const LowLatencyRouting& routing) {
  const int64_t capacity = routing.capacity();
  const ScaleWords words(spec, routing.capacity());
  const int64_t row_bytes = sent_bytes(spec);
  for (int rank = 0; rank < routing.spec.ranks(); ++rank) {
    RankLowLatencyDispatch& mine = ranks[rank];
    mine.x_out.assign(routing.rows_held(rank) * row_bytes, kBlank);
    mine.scales_out.assign(routing.rows_held(rank) / capacity * words.per_expert() * kWord, kBlank);
    mine.token_scales_out.assign(spec.token_scales ? routing.rows_held(rank) * kWord : 0, kBlank);
    mine.sources_out.assign(routing.rows_held(rank) * kWord, kBlank);
    mine.runs_out = runs_of(routing, rank);
    for (std::size_t i = 0; i < routing.row_indices[rank].size(); ++i) {
      const Row& row = routing.ranks[rank].rows[i];
      const int64_t row_index = routing.row_indices[rank][i];
      const QuantizedRow sent = as_sent(spec, ranks[row.source], row.token);
      std::memcpy(&mine.x_out[row_index * row_bytes], sent.values.data(), row_bytes);
      std::memcpy(&mine.sources_out[row_index * kWord], &row.token, kWord);
      for (int64_t word = 0; word < std::ssize(sent.scales); ++word) {
        const int64_t at =
            row_index / capacity * words.per_expert() + words.index(row_index % capacity, word);
        std::memcpy(&mine.scales_out[at * kWord], &sent.scales[word], kWord);
      }
      if (!spec.token_scales) continue;
      std::memcpy(&mine.token_scales_out[row_index * kWord],
                  &ranks[row.source].token_scales[row.token * kWord], kWord);
    }
  }
}

std::vector<GatedRows> gated_rows(const LowLatencyRouting& routing, int rank, int block_rows) {
  const int capacity = routing.capacity();
  const std::vector<std::int32_t>& counts = routing.ranks[rank].counts;
  std::vector<GatedRows> all;
  for (int expert = 0; expert < std::ssize(counts); ++expert) {
    if (block_rows == 0) {
      all.push_back({expert, expert * capacity, counts[expert]});
      continue;
    }
    const int blocks = (capacity + block_rows - 1) / block_rows;
    for (int row = 0; row < counts[expert]; row += block_rows) {
      all.push_back({expert * blocks + row / block_rows, expert * capacity + row,
                     std::min(block_rows, counts[expert] - row)});
    }
  }
  return all;
}

LowLatencyCombineCase::LowLatencyCombineCase(const LowLatencyRouting& routing,
                                             const LowLatencyCombineSpec& combine)
    : spec(combine) {
  Random random(spec.seed);
  for (const RankRouting& rank : routing.ranks) {
    ranks.push_back({random_rows(random, spec, std::ssize(rank.rows)),
                     random_weights(random, std::ssize(rank.ids)),
                     spec.id_type ? change_ids(random, rank.ids, routing.spec.topk) : rank.ids});
  }
  solve(routing);
}

void LowLatencyCombineCase::solve(const LowLatencyRouting& routing) {
  std::map<std::tuple<int, int, int64_t>, std::pair<int, int>> targets_and_rows;
  for (int target = 0; target < routing.spec.ranks(); ++target) {
    int number = 0;
    for (const Row& row : routing.ranks[target].rows) {
      targets_and_rows[{row.source, row.token, row.expert}] = {target, number++};
    }
  }
  const int topk = routing.spec.topk;
  const int64_t row_bytes = int64_t{spec.hidden} * size_of(spec.type);
  for (int rank = 0; rank < routing.spec.ranks(); ++rank) {
    RankLowLatencyCombine& mine = ranks[rank];
    mine.x = spread_rows(routing, *this, rank);
    mine.x_out.clear();
    mine.least.clear();
    mine.most.clear();
    for (int token = 0; token < routing.spec.tokens[rank]; ++token) {
      std::vector<Term> terms;
      for (int i = token * topk; i < (token + 1) * topk; ++i) {
        if (mine.ids[i] < 0) continue;
        const auto [target, row] = targets_and_rows.at({rank, token, mine.ids[i]});
        terms.push_back({&ranks[target].rows, row, mine.weights[i]});
      }
      Sum sum(spec.type, spec.hidden);
      for (const Term& term : terms) {
        const auto values =
            decode_all(FloatFormat::of(spec.type), row_of(*term.rows, term.row, row_bytes));
        sum.add(spec.fp8 ? through_fp8(values) : values, term.weight);
      }
      const Bytes row = sum.rounded();
      mine.x_out.insert(mine.x_out.end(), row.begin(), row.end());
      if (spec.logfmt) add_logfmt_bounds(terms, sum, mine);
    }
  }
}

}  // namespace shuttle::test
