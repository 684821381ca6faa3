// A low-latency handle's memory: the ids that this rank sent, and for each row that it received,
// where combine must return it. It holds no address in a communicator.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/base/layout_builder.hpp"
#include "protocol/base/thread_group.hpp"
#include "protocol/low_latency/staging.hpp"

namespace shuttle::protocol::low_latency {

struct alignas(16) Summary {
  std::uint64_t id;  // Names the dispatch on every rank; 0 until it has been received.
  std::int16_t rank;
  std::int16_t masks;  // Whether its communicator had them.
  std::int32_t rows;
  std::int32_t tokens;
  std::int32_t max_tokens;
  std::int32_t experts;
  std::int16_t topk;
  std::int16_t ranks;

  constexpr bool operator==(const Summary&) const = default;
};

struct alignas(8) Return {
  static constexpr int kSent = -1;  // In place of a row, in `Routes::unsent`.

  std::int32_t row;  // Of dispatch's output, counted through all local experts.
  std::uint16_t token;
  std::uint16_t rank_and_slot;

  SHUTTLE_HD static Return to(int rank, const Entry& entry, int row) {
    static_assert(kMaxRanks * kMaxTopK <= 1 << 16);
    return {row, entry.token, static_cast<std::uint16_t>(rank * kMaxTopK + entry.slot)};
  }
  [[nodiscard]] SHUTTLE_HD int rank() const { return rank_and_slot / kMaxTopK; }
  [[nodiscard]] SHUTTLE_HD int slot() const { return rank_and_slot % kMaxTopK; }
};

struct Routes : Shape {
  Summary* summary;
  /// [tokens, topk]. Of the slots that repeat an expert, all but the one that its row comes back to
  /// hold it `flipped`.
  std::int16_t* ids;
  Return* returns;       // In no fixed order.
  Return* unsent;        // The same, for the two stages of a gated send; see `gated_send.hpp`.
  std::int32_t* counts;  // The rows of each local expert.
  bool* absent;          // With masks, [ranks]: the sources that the dispatch left out.
  int max_rows;
  std::size_t bytes;

  /// Lays the arrays out from `memory`. Null memory serves to learn `bytes`.
  static Routes at(void* memory, const Shape& shape) {
    Routes routes{};
    static_cast<Shape&>(routes) = shape;
    routes.max_rows = shape.capacity() * shape.max_rows_per_token();
    LayoutBuilder take(memory);
    take(routes.summary, 1);
    take(routes.ids, static_cast<std::size_t>(shape.tokens) * shape.topk);
    take(routes.returns, routes.max_rows);
    take(routes.unsent, routes.max_rows);
    take(routes.counts, ceil_div<int>(shape.placement.experts, shape.placement.ranks));
    take(routes.absent, shape.placement.ranks);
    routes.bytes = take.bytes();
    return routes;
  }

  /// The slot to which the token's row comes back from `expert`; or -1.
  [[nodiscard]] SHUTTLE_HD int slot_of(int token, std::int64_t expert) const {
    for (const int k : range(expert < 0 ? 0 : topk)) {
      if (ids[token * topk + k] == expert) return k;
    }
    return -1;
  }

  template <Variant V>
  [[nodiscard]] SHUTTLE_HD Summary summarise(std::uint64_t id, const Context<V>& context,
                                             int rows) const {
    return {id,
            static_cast<std::int16_t>(context.rank),
            static_cast<std::int16_t>(context.masking()),
            rows,
            tokens,
            max_tokens,
            placement.experts,
            static_cast<std::int16_t>(topk),
            static_cast<std::int16_t>(placement.ranks)};
  }

  /// Whether `found`, read from `summary`, is of a dispatch that this rank received with this
  /// shape. If not, the rest of the handle means nothing.
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD bool matches(const Summary& found, const Context<V>& context) const {
    return found.id != 0 && found == summarise(found.id, context, found.rows);
  }
};

}  // namespace shuttle::protocol::low_latency
