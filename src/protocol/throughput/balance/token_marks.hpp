// Which tokens of a run chose which experts. A token has one row for an expert however many of its
// slots name it, so rows are counted in bits and not in ids.
#pragma once

#include <cstdint>

#include "protocol/throughput/balance/arguments.hpp"

namespace shuttle::protocol::throughput {

/// A bitmap in a block's scratch. It walks a run in *chunks* of as many tokens as it has room for.
class TokenMarks {
 public:
  SHUTTLE_HD TokenMarks(const BalanceArgs& args, PerExpert<std::uint32_t>& words, int run)
      : args_(args),
        words_(words),
        experts_(args.ids.placement.experts),
        first_(run * args.run_tokens),
        end_(min(first_ + args.run_tokens, args.ids.tokens)),
        room_(min(kMaxExperts / args.ids.placement.by_experts, kMostWords) * kTileTokens) {}

  [[nodiscard]] SHUTTLE_HD bool has_chunk() const { return first_ < end_; }
  [[nodiscard]] SHUTTLE_HD bool is_last_chunk() const { return first_ + room_ >= end_; }
  SHUTTLE_HD void next_chunk() { first_ += room_; }

  /// Calls `use(entry, id)` for this thread's part of the chunk's ids.
  template <ThreadGroup T, typename Use>
  SHUTTLE_HD void for_each_id(const T& group, Use use) const {
    const int first = first_ * args_.topk;
    pipeline(
        group, tokens() * args_.topk, [&](int i) { return args_.ids.ids[first + i]; },
        [&](int i, std::int64_t id) { use(first + i, id); });
  }

  /// Marks each of the chunk's tokens for the `expert_of(entry, id)` of its ids, unless that is
  /// kNoExpert.
  template <ThreadGroup T, typename ExpertOf>
  SHUTTLE_HD void mark_chunk(const T& group, ExpertOf expert_of) const {
    group.sync();  // Nobody still reads the last chunk's marks.
    for (const int i : strided(group, ceil_div(tokens(), kTileTokens) * experts_)) words_[i] = 0;
    group.sync();
    for_each_id(group, [&](int entry, std::int64_t id) {
      const int expert = expert_of(entry, id);
      const int token = entry / args_.topk - first_;
      if (expert != kNoExpert) mark(word(token / kTileTokens, expert), token % kTileTokens);
    });
    group.sync();
  }

  /// The expert's rows in the chunk.
  [[nodiscard]] SHUTTLE_HD int rows(int expert) const {
    return in_words(ceil_div(tokens(), kTileTokens), expert);
  }
  /// Those of them that come before the row of this entry's token.
  [[nodiscard]] SHUTTLE_HD int rows_before(int entry, int expert) const {
    const int token = entry / args_.topk - first_;
    const int whole = token / kTileTokens;
    return in_words(whole, expert) + popcount_below(word(whole, expert), token % kTileTokens);
  }

 private:
  static constexpr int kMostWords = 16;  // Of one expert, which `rows_before` reads one by one.

  [[nodiscard]] SHUTTLE_HD int tokens() const { return min(room_, end_ - first_); }
  [[nodiscard]] SHUTTLE_HD std::uint32_t& word(int index, int expert) const {
    return words_[index * experts_ + expert];
  }
  [[nodiscard]] SHUTTLE_HD int in_words(int count, int expert) const {
    int rows = 0;
    for (int index = 0; index < count; ++index) rows += popcount(word(index, expert));
    return rows;
  }

  const BalanceArgs& args_;
  PerExpert<std::uint32_t>& words_;
  int experts_;
  int first_;
  int end_;
  int room_;
};

}  // namespace shuttle::protocol::throughput
