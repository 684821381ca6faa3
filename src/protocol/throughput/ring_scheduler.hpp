// How warps claim work: pieces of the rank's own tokens, and batches of its rings.
#pragma once

#include <cstdint>

#include "protocol/throughput/transfer.hpp"

namespace shuttle::protocol::throughput {

/// Takes the next `count` items of `counter` for the whole warp, and returns the first.
template <Warp W>
SHUTTLE_HD int claim(const W& warp, Counter<std::int32_t>& counter, int count) {
  return warp.broadcast(is_leader(warp) ? counter.add(count) : 0);
}

/// The consecutive pieces of this rank's own tokens that a warp is working on.
class TokenClaim {
 public:
  /// Claims the next piece, and returns whether there was one.
  template <Warp W>
  SHUTTLE_HD bool take(const W& warp, State& state, const CommonArgs& args) {
    return take(warp, state, args, 1, args.routes.tokens);
  }
  /// The same for `count` pieces, of the first `tokens`.
  template <Warp W>
  SHUTTLE_HD bool take(const W& warp, State& state, const CommonArgs& args, int count, int tokens) {
    if (exhausted_) return false;
    const int first = claim(warp, state.next_piece, count);
    token_ = first / args.split.pieces;
    piece_ = first % args.split.pieces;
    held_ = max(min(args.pieces_of(tokens) - first, count), 0);
    exhausted_ = held_ == 0;
    return !exhausted_;
  }
  /// The first `count` are done, which are whole rows or one piece.
  SHUTTLE_HD void drop(const CommonArgs& args, int count = 1) {
    held_ -= count;
    piece_ = wrap(piece_ + 1, args.split.pieces);
    if (piece_ == 0) token_ += count;
  }

  [[nodiscard]] SHUTTLE_HD int held() const { return held_; }
  [[nodiscard]] SHUTTLE_HD int token() const { return token_; }
  [[nodiscard]] SHUTTLE_HD int piece() const { return piece_; }

 private:
  int token_ = 0;
  int piece_ = 0;
  int held_ = 0;
  bool exhausted_ = false;
};

/// Consecutive pieces of one ring.
struct Batch {
  int ring;
  int first;
  int count;  // 0 when no ring has any left.
};

/// Rings `first` to `first + count`, with the pieces and the next unclaimed one of each.
struct Rings {
  int first;
  int count;
  const TokenRange* token_ranges;
  Counter<std::int32_t>* next;
};

/// The most rings that one warp serves. Where there are more, a block's warps divide them.
template <Variant V>
inline constexpr int kSchedulerRings = V::kMustSpanNodes ? 128 : V::kRanks;

/// The window's rings that this thread's warp serves. Every block serves them all.
template <Block B, Variant V>
SHUTTLE_HD Rings window_rings(const B& block, const Context<V>& context, const Peers<V>& peers) {
  constexpr int kRings = kSchedulerRings<V>;
  const int groups = kRings < V::kRanks ? ceil_div(context.ranks, kRings) : 1;
  const int first = warp_in_block(block) % groups * kRings;
  return {first, min(context.ranks - first, kRings), peers.here.data(),
          context.state().next_in_ring.data()};
}

/// Each warp holds a batch of every ring. If those reach far beyond what the rings hold, most warps
/// wait for a few, so more warps take smaller batches. So does a small call, to give each warp
/// some.
SHUTTLE_HD int batch_for(int warps, int ranks, const CommonArgs& args) {
  constexpr int kFewWarps = 48;
  const int in_rings = ceil_div(args.batch * kFewWarps, max(warps, kFewWarps));
  const std::int64_t offered = std::int64_t{args.routes.summary->max_tokens} * ranks;
  return static_cast<int>(min<std::int64_t>(offered / (3 * warps) + 1, in_rings));
}

/// Takes a warp through some rings, round-robin. A batch that was not ready stays claimed by the
/// warp, and comes up again on the next round.
template <Warp W>
class RingScheduler {
 public:
  /// `held` has room for each of the rings. A warp claims `run` consecutive batches at once.
  SHUTTLE_HD RingScheduler(const W& warp, const Rings& rings, int batch, int start,
                           std::int32_t* held, int run = 1)
      : warp_(warp),
        rings_(rings),
        held_(held),
        batch_(batch),
        claimed_(batch * run),
        cursor_(start % rings.count) {
    for (const int i : strided(warp, rings.count)) held[i] = pieces(i) == 0 ? kClosed : kNothing;
    count_open();
  }

  /// Skips the held batches whose last piece is not `ready(ring, index)`, unless none is ready. The
  /// warp's threads check them in parallel, so blocked rings cost one memory latency in all.
  template <typename Ready>
  SHUTTLE_HD Batch next(Ready ready) {
    while (open_) {
      const bool found = advance_to([&](int i) {
        const int first = held_[i];
        if (first < 0) return first == kNothing;
        return ready(rings_.first + i, min(first + batch_, pieces(i)) - 1);
      });
      if (!found) advance_to([&](int i) { return held_[i] != kClosed; });
      int first = held_[cursor_];
      if (first == kNothing) first = claim(warp_, unclaimed(cursor_), claimed_);
      const int left = pieces(cursor_) - first;
      if (left > 0) {
        hold(first);
        return {rings_.first + cursor_, first, min(left, batch_)};
      }
      close_finished();
    }
    return {};
  }

  /// The batch from `next` is done.
  SHUTTLE_HD void drop() {
    const int next = held_[cursor_] + batch_;
    hold(claimed_ > batch_ && next % claimed_ != 0 ? next : kNothing);
  }

 private:
  static constexpr int kNothing = -1;
  static constexpr int kClosed = -2;

  [[nodiscard]] SHUTTLE_HD int pieces(int i) const {
    return rings_.token_ranges[rings_.first + i].pieces;
  }
  [[nodiscard]] SHUTTLE_HD Counter<std::int32_t>& unclaimed(int i) const {
    return rings_.next[rings_.first + i];
  }

  /// Moves on to the next ring that is `wanted`, and returns whether there is one.
  template <typename Wanted>
  SHUTTLE_HD bool advance_to(Wanted wanted) {
    const auto ahead = [&](int step) { return wrap(cursor_ + 1 + step, rings_.count); };
    const int step = find_first(warp_, rings_.count, [&](int i) { return wanted(ahead(i)); });
    if (step >= 0) cursor_ = ahead(step);
    return step >= 0;
  }

  SHUTTLE_HD void hold(int first) {
    warp_.sync();
    if (is_leader(warp_)) held_[cursor_] = first;
    warp_.sync();
  }

  /// Rings tend to run out together. One look at all of them saves a claim on each.
  SHUTTLE_HD void close_finished() {
    warp_.sync();
    for (const int i : strided(warp_, rings_.count)) {
      if (held_[i] != kNothing) continue;
      if (i == cursor_ || unclaimed(i).read() >= pieces(i)) held_[i] = kClosed;
    }
    count_open();
  }

  SHUTTLE_HD void count_open() {
    warp_.sync();
    open_ = find_first(warp_, rings_.count, [&](int i) { return held_[i] != kClosed; }) >= 0;
  }

  W warp_;
  Rings rings_;
  std::int32_t* held_;
  int batch_;
  int claimed_;  // Pieces at once.
  int cursor_;
  bool open_ = false;
};

}  // namespace shuttle::protocol::throughput
