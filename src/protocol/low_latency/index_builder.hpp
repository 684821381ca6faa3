// The index block's part of a low-latency dispatch's send. It writes each rank a list of the rows
// that it gets, with each row's index among this rank's rows for the same expert. To find a row's
// position in its output, a receiver then only adds the counts of the sources before this one.
#pragma once

#include <array>
#include <cstdint>

#include "protocol/low_latency/send.hpp"
#include "protocol/sync/check_ids.hpp"

namespace shuttle::protocol::low_latency {

template <Variant V>
struct IndexBuilderScratch {
  static constexpr int kWordTokens = 32;
  static constexpr int kMaxWords = 4;

  // Of one chunk of tokens.
  PerExpert<std::uint32_t> chosen;  // [word][expert]: a bit for each token.
  std::array<std::int16_t, kMaxWords * kWordTokens * kMaxTopK> experts;

  PerExpert<std::uint16_t> counts;  // Of the chunks so far.
  std::array<std::int32_t, V::kRanks> listed;
};

template <Block B, Variant V>
class IndexBuilder {
 public:
  /// It touches only the scratch, so it may run before `pdl_wait`.
  SHUTTLE_HD IndexBuilder(const B& block, const Context<V>& context, const DispatchArgs& args,
                          IndexBuilderScratch<V>& scratch)
      : block_(block),
        context_(context),
        args_(args),
        scratch_(scratch),
        ids_{args.ids, args.routes.tokens, args.routes.topk, args.routes.placement},
        words_(min(min(kMaxExperts / ids_.placement.by_experts, IndexBuilderScratch<V>::kMaxWords),
                   ceil_div(ids_.tokens, kWordTokens))) {
    for (const int rank : strided(block_, context.ranks)) scratch_.listed[rank] = 0;
    for (const int expert : strided(block_, ids_.placement.experts)) start_chunk(expert, 0);
    block_.sync();
  }

  /// Returns whether all rows were listed, and the headers posted. If not, the call has failed.
  [[nodiscard]] SHUTTLE_HD bool run() {
    if (const int second = block_.size() + block_.thread_rank(); second < ids_.entries())
      ids_.ids.prefetch(second);
    bool valid = mark_chunk(0);
    const Send send(context_, Operation::kLowLatencyDispatch, args_.pending_slot);
    const Call<V>& call = send.call();
    send.post_headers(backwards(block_), args_.fields, handle_id(call));
    for (int first = 0; block_.all(valid && send.allowed());) {
      list_chunk(call, first);
      first += words_ * kWordTokens;
      if (first >= ids_.tokens) {
        post_counts(call);
        if (context_.spans_nodes()) put_lists(call);
        return true;
      }
      block_.sync();  // The bitmap and the counts have been read.
      for (const int expert : strided(block_, ids_.placement.experts))
        start_chunk(expert, count(expert));
      block_.sync();
      valid = mark_chunk(first);
    }
    if (is_leader(block_)) ids_.report(call);
    return false;
  }

 private:
  static constexpr int kWordTokens = IndexBuilderScratch<V>::kWordTokens;

  [[nodiscard]] SHUTTLE_HD std::uint32_t& word(unsigned number, int expert) const {
    return scratch_.chosen[number * ids_.placement.experts + expert];
  }

  [[nodiscard]] SHUTTLE_HD int entries(int first_token) const {
    return min(words_ * kWordTokens, ids_.tokens - first_token) * ids_.topk;
  }
  /// The expert's rows before this chunk, and in its first `words` words.
  [[nodiscard]] SHUTTLE_HD int count(int expert, unsigned words) const {
    int rows = scratch_.counts[expert];
    SHUTTLE_UNROLL
    for (unsigned w = 0; w < IndexBuilderScratch<V>::kMaxWords; ++w)
      rows += w < words ? popcount(word(w, expert)) : 0;
    return rows;
  }
  [[nodiscard]] SHUTTLE_HD int count(int expert) const { return count(expert, words_); }

  SHUTTLE_HD void start_chunk(int expert, int rows_before) {
    scratch_.counts[expert] = static_cast<std::uint16_t>(rows_before);
    for (const int w : range(words_)) word(w, expert) = 0;
  }

  /// Returns whether this thread's ids were valid. Of the slots that repeat an expert, any one may
  /// win its bit: that decides only which slot combine will return the row to.
  SHUTTLE_HD bool mark_chunk(int first_token) {
    const int first = first_token * ids_.topk;
    bool valid = true;
    for (const int i : strided(block_, entries(first_token))) {
      const std::int64_t id = ids_.ids[first + i];
      int expert = ids_.expert(context_.state(), first + i, id);
      const unsigned token = i / args_.by_topk;
      valid &= expert == id;
      if (expert != kNoExpert &&
          !mark(word(token / kWordTokens, expert), static_cast<int>(token % kWordTokens)))
        expert = flipped(expert);
      scratch_.experts[i] = args_.routes.ids[first + i] = static_cast<std::int16_t>(expert);
    }
    return valid;
  }

  /// An atomic picks an entry's position in the list, but its row follows from the bitmap alone,
  /// and so is deterministic.
  SHUTTLE_HD void list_chunk(const Call<V>& call, int first_token) {
    for (const int i : strided(block_, entries(first_token))) {
      const int expert = scratch_.experts[i];
      if (expert < 0) continue;
      const unsigned token = i / args_.by_topk;
      const int index =
          count(expert, token / kWordTokens) +
          popcount_below(word(token / kWordTokens, expert), static_cast<int>(token % kWordTokens));
      const int owner = ids_.placement.owner(expert);
      if (!call.reaches(owner)) continue;
      const int position = tally(scratch_.listed[owner]);
      store_whole(list_for(call, owner) + args_.staging.entry<V>(position),
                  Entry{static_cast<std::uint16_t>(first_token + token),
                        static_cast<std::uint16_t>(i - token * ids_.topk),
                        static_cast<std::uint16_t>(expert - ids_.placement.first(owner)),
                        static_cast<std::uint16_t>(index)});
    }
  }

  [[nodiscard]] SHUTTLE_HD std::byte* list_for(const Call<V>& call, int owner) const {
    if (!context_.same_node(owner))
      return send_buffer(call) + args_.staging.send_buffer_list(owner);
    return context_.staging_buffer(context_.local_rank_of(owner), call.epoch()) +
           args_.staging.list(context_.rank);
  }

  SHUTTLE_HD void post_counts(const Call<V>& call) {
    const Placement& placement = ids_.placement;
    const auto count_at = [&](int owner, int local) -> std::int32_t& {
      if (counts_in_lists(context_)) {
        return *reinterpret_cast<std::int32_t*>(list_for(call, owner) +
                                                args_.staging.count<V>(local));
      }
      return call.node_headers(owner).counts[context_.rank * (placement.count(owner) + 1) + local];
    };
    for (const int expert : strided(middle_half(block_), placement.experts)) {
      const int owner = placement.owner(expert);
      if (call.reaches(owner)) count_at(owner, expert - placement.first(owner)) = count(expert);
    }
    block_.sync();  // The lists' lengths are final.
    for (const int owner : strided(block_, placement.ranks)) {
      if (!call.reaches(owner)) continue;
      count_at(owner, placement.count(owner)) = scratch_.listed[owner];
      if (context_.spans_nodes()) call.net_header_for(owner).rows = scratch_.listed[owner];
    }
  }

  /// An empty list is not sent: the NetHeader says that it has no rows.
  SHUTTLE_HD void put_lists(const Call<V>& call) {
    block_.sync();  // The lists and the headers are complete.
    if (context_.flagged_packets()) put_net_headers(backwards(block_), call);
    const auto warp = block_.warp();
    for (int step = warp_in_block(block_); step < context_.ranks; step += warps_in_block(block_)) {
      const int owner = context_.staggered(step);
      if (context_.same_node(owner) || scratch_.listed[owner] == 0) continue;
      const int extent = args_.staging.list_extent(scratch_.listed[owner]);
      if (context_.flagged_packets()) write_flags(warp, call, list_for(call, owner), extent);
      put_rows(warp, call, 1, [&](int /*only*/) -> RowPut {
        return {context_.first_hop(owner), extent, args_.staging.send_buffer_list(owner),
                args_.staging.list(context_.pair_index(context_.rank, owner))};
      });
    }
  }

  B block_;
  const Context<V>& context_;
  const DispatchArgs& args_;
  IndexBuilderScratch<V>& scratch_;
  CheckedIds ids_;
  int words_;  // Of the bitmap, for each expert.
};

}  // namespace shuttle::protocol::low_latency
