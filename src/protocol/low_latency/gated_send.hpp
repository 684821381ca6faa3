// The first stage of a gated combine. It runs on a few SMs beside the kernel that writes its input,
// and sends each row once the row's counter has come. It ends as soon as *all* counters have come,
// however many rows are left. That kernel then needs its SMs no more, and the ordinary send takes
// the rest on all of them. That send also posts the headers and the signals, which cover this
// stage's stores since it starts after this stage's end.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "protocol/low_latency/gate_watcher.hpp"
#include "protocol/low_latency/row_returner.hpp"

namespace shuttle::protocol::low_latency {

struct GatedSendScratch {
  CombineSendScratch send;
  GateView gate;
};

/// The rows of one of `senders` warps, which are every so many of the handle's. Each thread holds
/// the entry of one in a register, and alone reads and writes its entries of `Routes::unsent`.
template <Warp W>
class UnsentRows {
 public:
  SHUTTLE_HD UnsentRows(const W& warp, const Routes& routes, int rows, int sender, int senders)
      : warp_(warp),
        unsent_(routes.unsent),
        rows_(rows),
        first_(sender + warp.thread_rank() * senders),
        step_(warp.size() * senders),
        turns_(ceil_div(max(rows - sender, 0), step_)) {
    for (const int i : Stride<int>{first_, rows, step_}) unsent_[i] = routes.returns[i];
    load();
  }

  /// A row that `is_written`, or else one that is `Return::kSent`. It starts from the last find, so
  /// that no search walks over all the rows before that again.
  template <typename IsWritten>
  SHUTTLE_HD Return find(IsWritten is_written) {
    for (int left = turns_; left > 0; --left) {
      const std::uint32_t votes = warp_.ballot(held_.row != Return::kSent && is_written(held_.row));
      if (votes != 0) return take(lowest_bit(votes));
      if (turns_ == 1) break;
      turn_ = wrap(turn_ + 1, turns_);
      load();
    }
    return none();
  }

  /// These two are for the row that was found last. This is its number in the handle.
  [[nodiscard]] SHUTTLE_HD int number() const {
    return static_cast<int>(warp_.reduce_or(found_ ? first_ + turn_ * step_ : 0));
  }
  SHUTTLE_HD void mark_sent() {
    if (found_) unsent_[first_ + turn_ * step_].row = held_.row = Return::kSent;
  }

 private:
  SHUTTLE_HD static Return none() { return {Return::kSent, 0, 0}; }

  SHUTTLE_HD void load() {
    const int i = first_ + turn_ * step_;
    held_ = i < rows_ ? load_whole<Return>(&unsent_[i]) : none();
  }

  SHUTTLE_HD Return take(int lane) {
    found_ = warp_.thread_rank() == lane;
    auto words = std::bit_cast<std::array<std::uint32_t, 2>>(held_);
    for (std::uint32_t& word : words) word = warp_.reduce_or(found_ ? word : 0);
    warp_.sync();  // What that thread acquired now holds for the whole warp.
    return std::bit_cast<Return>(words);
  }

  W warp_;
  Return* unsent_;
  int rows_;
  int first_;
  int step_;
  int turns_;  // The warp holds all of its rows in so many turns, and usually in one.
  int turn_ = 0;
  Return held_{};
  bool found_ = false;
};

template <Block B, Mover M, Variant V>
SHUTTLE_HD void run_gated_send(const B& block, M& mover, const Context<V>& context,
                               const CombineArgs& args, GatedSendScratch& scratch) {
  const auto warp = block.warp();
  const Routes& routes = args.routes;
  // A block's last warp watches the gate. It sends too only if it is alone.
  const bool watches = warp_in_block(block) == warps_in_block(block) - 1;
  const int senders = max(warp_count(block) - block.count(), block.count());
  RowReturner returner(block, mover, context, args, scratch.send, senders);
  pdl_wait();
  const Summary summary = *routes.summary;
  const Send send(context, Operation::kLowLatencyCombine, args.pending_slot);
  const Call<V>& call = send.call();
  GateWatcher watcher(warp, call, args, scratch.gate);
  if (watches) watcher.start(routes);
  // The next stage trusts `unsent` unless the call has failed.
  const bool valid = routes.matches(summary, context);
  if (is_leader(block) && !send.in_order()) raise_out_of_order(call);
  if (is_leader(block) && !valid)
    call.raise({.cause = Cause::kStaleHandle, .culprit = context.rank});
  if (!block.all(send.allowed() && valid)) return;

  UnsentRows rows(warp, routes, returner.sends() ? summary.rows : 0, warp_index(block),
                  returner.warps());
  returner.expect(summary.rows);
  const auto status = [&] { return warp.broadcast(scratch.gate.status.read()); };
  for (std::uint32_t polls = 0; status() == GateView::kClosed;) {
    if (watches) watcher.poll();
    const Return back = rows.find([&](int row) {
      return SHUTTLE_FAULT(row_sent_before_its_counter) || scratch.gate.is_written(args.gate, row);
    });
    if (back.row == Return::kSent) {
      back_off(polls = min(polls + 1, 1U << 30U));
      continue;
    }
    polls = 0;
    // A row that is given up halfway is sent again, whole, by the next stage.
    PieceIterator piece(args.split, 0, 1);
    for (; piece.row() == 0 && status() == GateView::kClosed; piece.advance()) {
      if (!returner.send(call, rows.number(), back, *piece)) return;
    }
    if (piece.row() > 0) rows.mark_sent();
  }
  if (status() == GateView::kFailed) return;
  // No sooner: the next stage's blocks would take the SMs of the kernel that this one awaits.
  pdl_launch_dependents();
  if (is_leader(warp)) count_traffic(context, returner.traffic());
  // The next stage takes the same slots of the send buffer, and sees it if this wait fails.
  if (!SHUTTLE_FAULT(send_buffer_not_freed_after_the_gate)) returner.free_all_slots(call);
}

}  // namespace shuttle::protocol::low_latency
