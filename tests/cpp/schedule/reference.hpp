// Every call's inputs and results, from the scenario alone. Values are whole numbers that differ
// from call to call, so sums are exact in any order, and a stale row shows.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "schedule/scenario.hpp"
#include "support/wire_formats.hpp"

namespace shuttle::test::schedule {

/// An array of int32 or FP32.
using Words = std::vector<std::int32_t>;
/// By rank: 1 for one that is left out.
using Mask = std::vector<std::int32_t>;

inline constexpr std::int32_t kUnwritten = 0x5a5a'5a5a;
inline constexpr std::int32_t kPoisoned = -1;

inline std::int32_t as_float(int value) {
  return std::bit_cast<std::int32_t>(static_cast<float>(value));
}

inline Words as_floats(Words values) {
  std::ranges::transform(values, values.begin(), as_float);
  return values;
}

inline Words transposed(const Words& words, std::size_t rows) {
  Words by_column(words.size());
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::size_t columns = words.size() / rows;
    by_column[i % columns * rows + i / columns] = words[i];
  }
  return by_column;
}

/// A token, or the row that it has on a `target` rank or with an `expert`. Padding has no source.
struct Row {
  int source = -1;
  int token = -1;
  int target = -1;
  int expert = -1;
};

/// What one rank passes to one call, and must get from it.
class Reference {
 public:
  static constexpr int kScaleColumns = 3;
  static constexpr float kGlobalScale = 0x1p-18F;  // It brings every group into NVFP4's range.

  Reference(const Scenario& scenario, const Call& call, int rank)
      : batch_(scenario.batches[call.batch]), call_(call), rank_(rank) {}

  [[nodiscard]] std::vector<int> local_experts() const {
    std::vector<int> experts;
    for (int expert = 0; expert < batch_.experts; ++expert) {
      if (batch_.owner(expert) == rank_) experts.push_back(expert);
    }
    return experts;
  }

  [[nodiscard]] std::vector<Row> tokens() const {
    std::vector<Row> rows(batch_.tokens(rank_));
    for (int token = 0; token < std::ssize(rows); ++token) rows[token] = {rank_, token};
    return rows;
  }

  /// The rows that this rank receives, with their padding.
  [[nodiscard]] std::vector<Row> rows(const Mask& mask) const {
    if (!batch_.expert_major) return rows_of(-1, mask);
    std::vector<Row> all;
    for (const int expert : local_experts()) {
      const std::vector<Row> its = rows_of(expert, mask);
      const int grain = call_.low_latency() ? capacity() : batch_.alignment;
      const int held = call_.low_latency() ? 1 : (std::ssize(its) + grain - 1) / grain;
      all.insert(all.end(), its.begin(), its.end());
      all.resize(all.size() - its.size() + held * grain);
    }
    return all;
  }

  /// Rank-major order counts slots, and not rows.
  [[nodiscard]] Words counts(const Mask& mask) const {
    Words counts;
    for (const int expert : local_experts()) {
      int count = 0;
      for (const Row& row : rows_of(expert, mask)) {
        for (int k = 0; k < batch_.topk; ++k) {
          count += !batch_.expert_major && id(row, k) == expert ? 1 : 0;
        }
        count += batch_.expert_major ? 1 : 0;
      }
      counts.push_back(count);
    }
    return counts;
  }

  // Dispatch. For `tokens()` these are inputs, and for `rows()` results.

  [[nodiscard]] Words payload(const std::vector<Row>& rows, int columns, int padding) const {
    return table(rows, columns, [&](const Row& row, int column) {
      return row.source < 0 ? padding : as_float(value({row.source, row.token}, column + columns));
    });
  }
  struct Payload {
    Words x;
    Words scales;
  };
  [[nodiscard]] Words sent_payload() const {
    if (call_.quantization != Quantization::kNone) return unquantized();
    return payload(tokens(), call_.hidden, 0);
  }
  [[nodiscard]] Payload received_payload(const std::vector<Row>& rows, int padding) const {
    if (call_.quantization != Quantization::kNone) return quantized(rows, padding);
    return {call_.factors ? weighted_payload(rows) : payload(rows, call_.hidden, padding),
            payload(rows, call_.extras ? kScaleColumns : 0, 0)};
  }
  [[nodiscard]] static Words sources(const std::vector<Row>& rows, int padding) {
    return table(rows, 1, [&](const Row& row, int /*column*/) {
      return row.source < 0 ? padding : row.token;
    });
  }
  [[nodiscard]] Words token_weights() const {
    return as_floats(table(tokens(), batch_.topk, [&](Row row, int k) { return weight(row, k); }));
  }

  [[nodiscard]] Words received_ids(const std::vector<Row>& rows) const {
    const std::vector<int> local = local_experts();
    return table(rows, batch_.topk, [&](const Row& row, int k) {
      return row.source >= 0 && takes(row, k) ? id(row, k) - local.front() : -1;
    });
  }
  [[nodiscard]] Words received_weights(const std::vector<Row>& rows) const {
    return as_floats(table(rows, weight_columns(), [&](const Row& row, int column) {
      int total = 0;
      for (int k = 0; k < batch_.topk && row.source >= 0; ++k) {
        const bool counts = takes(row, k) && (batch_.expert_major || k == column);
        total += counts ? weight({row.source, row.token}, k) : 0;
      }
      return total;
    }));
  }

  // A dispatch that quantises.

  /// Two bfloat16 values to a word.
  [[nodiscard]] Words unquantized() const {
    return table(tokens(), call_.hidden / 2, [&](const Row& token, int word) {
      return bfloat16(token, 2 * word) >> 16U | bfloat16(token, 2 * word + 1);
    });
  }
  [[nodiscard]] Payload quantized(const std::vector<Row>& rows, int padding) const {
    const Quantization format = call_.quantization;
    Words values;
    Words scales;
    for (const Row& row : rows) {
      if (row.source < 0) {
        values.resize(values.size() + value_bytes(call_.hidden, format) / 4, padding);
        scales.resize(scales.size() + scale_words(call_.hidden, format), padding);
        continue;
      }
      std::vector<float> channels(call_.hidden);
      for (int i = 0; i < call_.hidden; ++i) channels[i] = std::bit_cast<float>(bfloat16(row, i));
      const QuantizedRow its = quantize(channels, format, kGlobalScale);
      const Words words = from_bytes<std::int32_t>(its.values);
      values.insert(values.end(), words.begin(), words.end());
      scales.insert(scales.end(), its.scales.begin(), its.scales.end());
    }
    return {values, scales};
  }

  // A dispatch with factors. Each row of the combine's input is -1, 0, 1, -1 and so on.

  [[nodiscard]] Words weighted_payload(const std::vector<Row>& rows) const {
    return as_floats(table(rows, call_.hidden, [&](const Row& row, int column) {
      return row.source < 0 ? 0 : factor_of(row) * sent(row, column);
    }));
  }
  [[nodiscard]] Words combined_rows(const std::vector<Row>& rows) const {
    return as_floats(
        table(rows, call_.hidden, [&](Row /*row*/, int column) { return column % 3 - 1; }));
  }
  [[nodiscard]] Words factor_gradients(const std::vector<Row>& rows) const {
    return as_floats(table(rows, 1, [&](const Row& row, int /*column*/) {
      int total = 0;
      for (int column = 0; column < call_.hidden && row.source >= 0; ++column)
        total += (column % 3 - 1) * sent(row, column);
      return total;
    }));
  }

  // Combine. Its input owes nothing to the dispatch, so two mistakes cannot cancel.

  [[nodiscard]] Words answers(const std::vector<Row>& rows) const {
    return table(rows, call_.hidden, [&](const Row& row, int column) {
      return row.source < 0 ? kPoisoned : as_float(value(row, column));
    });
  }
  [[nodiscard]] Words answer_weights(const std::vector<Row>& rows) const {
    return as_floats(table(rows, weight_columns(), [&](Row row, int k) { return weight(row, k); }));
  }

  [[nodiscard]] Words factors(const std::vector<Row>& rows) const {
    return table(rows, 1, [&](const Row& row, int /*column*/) {
      return row.source < 0 ? kPoisoned : as_float(factor_of(row));
    });
  }

  [[nodiscard]] Words sums(const Mask& mask) const {
    return as_floats(table(tokens(), call_.hidden, [&](const Row& token, int column) {
      int total = 0;
      for (int k = 0; k < batch_.topk; ++k) {
        const Row row = answer(token, k);
        if (row.target < 0 || mask[row.target] != 0) continue;
        const int factor = call_.low_latency() ? weight(token, k) : repeats(token, k) ? 0 : 1;
        total += factor * factor_of(row) * value(row, column);
      }
      return total;
    }));
  }
  [[nodiscard]] Words incomplete(const Mask& mask) const {
    return table(tokens(), 1, [&](const Row& token, int /*column*/) {
      int lost = 0;
      for (int k = 0; k < batch_.topk; ++k) {
        lost |= id(token, k) < 0 ? 0 : mask[answer(token, k).target];
      }
      return lost;
    });
  }
  [[nodiscard]] Words summed_weights() const {
    return as_floats(table(tokens(), batch_.topk, [&](const Row& token, int slot) {
      if (batch_.expert_major) return id(token, slot) < 0 ? 0 : weight(answer(token, slot), 0);
      int total = 0;
      for (int k = 0; k < batch_.topk; ++k) {
        total += id(token, k) < 0 || repeats(token, k) ? 0 : weight(answer(token, k), slot);
      }
      return total;
    }));
  }

 private:
  template <typename At>
  static Words table(const std::vector<Row>& rows, int columns, At at) {
    Words words(rows.size() * columns);
    auto word = words.begin();
    for (const Row& row : rows) {
      for (int column = 0; column < columns; ++column) *word++ = at(row, column);
    }
    return words;
  }

  [[nodiscard]] int capacity() const { return batch_.ranks() * batch_.max_tokens; }
  [[nodiscard]] int weight_columns() const { return batch_.expert_major ? 1 : batch_.topk; }
  [[nodiscard]] int id(const Row& row, int k) const { return batch_.id(row.source, row.token, k); }

  /// The row that serves a token's slot.
  [[nodiscard]] Row answer(const Row& token, int k) const {
    const int expert = id(token, k);
    return {token.source, token.token, batch_.owner(expert), batch_.expert_major ? expert : -1};
  }
  [[nodiscard]] bool takes(const Row& row, int k) const {
    const Row its = answer(row, k);
    return its.target == row.target && its.expert == row.expert;
  }
  /// Whether an earlier slot has the same row.
  [[nodiscard]] bool repeats(const Row& token, int k) const {
    for (int earlier = 0; earlier < k; ++earlier) {
      if (takes(answer(token, k), earlier)) return true;
    }
    return false;
  }

  /// The tokens that name `expert`, or with -1 any of this rank's.
  [[nodiscard]] std::vector<Row> rows_of(int expert, const Mask& mask) const {
    std::vector<Row> rows;
    for (int source = 0; source < batch_.ranks(); ++source) {
      for (int token = 0; token < batch_.tokens(source) && mask[source] == 0; ++token) {
        const Row row{source, token, rank_, expert};
        bool named = false;
        for (int k = 0; k < batch_.topk; ++k) {
          named |= expert < 0 ? batch_.owner(id(row, k)) == rank_ : id(row, k) == expert;
        }
        if (named) rows.push_back(row);
      }
    }
    return rows;
  }

  /// From 1 to 65536.
  [[nodiscard]] int value(const Row& row, int column) const {
    std::uint64_t key = call_.number;
    for (const int part : {row.source, row.token, row.target, row.expert})
      key = key * 64 + part + 1;
    return 1 + static_cast<int>((Random(key).bits() + 977U * column) % 65536);
  }
  [[nodiscard]] int sent(const Row& row, int column) const {
    return value({row.source, row.token}, column + call_.hidden);
  }
  /// As the bits of a float. Each group has a magnitude of its own.
  [[nodiscard]] std::int32_t bfloat16(const Row& row, int column) const {
    const int group = column / group_of(call_.quantization);
    return as_float(sent(row, column) << sent(row, group) % 14) & ~0xffff;
  }
  [[nodiscard]] int weight(const Row& row, int k) const { return 1 + value(row, k) % 31; }
  [[nodiscard]] int factor_of(const Row& row) const { return call_.factors ? weight(row, 7) : 1; }

  const Batch& batch_;
  const Call& call_;
  int rank_;
};

}  // namespace shuttle::test::schedule
