// The first stage of a gated combine. It runs on a few SMs beside the kernel that writes its input,
// and sends each row once the row's counter has come. It ends as soon as *all* counters have come,
// however many rows are left. That kernel then needs its SMs no more, and the ordinary send takes
// the rest on all of them. That send also posts the headers and the signals, which cover this
// stage's stores since it starts after this stage's end.
#pragma once

#include <bit>
#include <cstdint>
#include <utility>

#include "protocol/low_latency/row_returner.hpp"

namespace shuttle::protocol::low_latency {

/// One warp's view of the counters.
template <Warp W, Variant V>
class GateWatcher {
 public:
  SHUTTLE_HD GateWatcher(const W& warp, const Call<V>& call, const CombineArgs& args)
      : warp_(warp),
        call_(call),
        gate_(args.gate),
        routes_(args.routes),
        experts_(args.routes.placement.count(call.context().rank)) {}

  /// For any one thread. The row may be read after a true answer and a barrier of the warp.
  [[nodiscard]] SHUTTLE_HD bool is_written(int row) const {
    const int expert = row / gate_.by_capacity;
    return has_come(expert, (row - expert * routes_.capacity()) / gate_.block_rows);
  }

  /// Whether every awaited counter has been seen with its target.
  [[nodiscard]] SHUTTLE_HD bool is_open() {
    const int closed = first_unready(warp_, experts_ - expert_,
                                     [&](int i) { return missing_block(expert_ + i) < 0; });
    if (closed != 0) {  // The counter that was awaited has come.
      deadline_ = {};
      if (std::exchange(reported_, false)) call_.context().host_status->gate.awaited.post(0);
    }
    expert_ += closed;
    return closed < 0;
  }

  /// Call when nothing could be sent. False if the call has failed.
  [[nodiscard]] SHUTTLE_HD bool keep_waiting() {
    back_off(++polls_);
    return polls_ % kPollsPerCheck != 0 || warp_.all(!is_leader(warp_) || check());
  }
  SHUTTLE_HD void note_row_sent() { polls_ = 0; }

 private:
  // A check takes a GPU as long as a poll. A CPU's polls end up sleeping, which takes far longer.
  static constexpr std::uint32_t kPollsPerCheck = W::size();

  [[nodiscard]] SHUTTLE_HD int counter(int expert, int block) const {
    return expert * gate_.blocks + block;
  }
  [[nodiscard]] SHUTTLE_HD bool has_come(int expert, int block) const {
    return load_callers_counter(gate_.counters[counter(expert, block)]) == gate_.target;
  }
  /// The expert's first block whose counter is awaited and has not come, or -1.
  [[nodiscard]] SHUTTLE_HD int missing_block(int expert) const {
    const int rows = gate_.by_expert ? 1 : min(routes_.counts[expert], routes_.capacity());
    for (const int block : range((rows + gate_.block_rows - 1) / gate_.block_rows)) {
      if (!has_come(expert, block)) return block;
    }
    return -1;
  }

  /// Peers wait for this rank meanwhile, and may give up first. So the host is told early which
  /// counter is awaited, and names it whichever fault ends the call.
  SHUTTLE_HD bool check() {
    const Context<V>& context = call_.context();
    const bool expired = deadline_.passed(context);
    const std::uint64_t interval = deadline_.waited_ns() / kLongWaitNanos;
    if (std::exchange(interval_, interval) < interval || expired) {
      report();
      poll_interrupt();
      if (context.host_status->aborted.read() != 0)
        call_.raise({.cause = Cause::kAborted, .culprit = context.rank});
      if (expired) call_.blame_itself(Phase::kGate);
      if (protocol::detail::accept_any_abort(call_, /*remote_too=*/true)) return false;
    }
    return !call_.failed();
  }

  SHUTTLE_HD void report() {
    const int block = missing_block(expert_);
    if (block < 0) return;
    const int index = counter(expert_, block);
    GateReport& gate = call_.context().host_status->gate;
    gate.terms.write(std::bit_cast<std::uint64_t>(GateReport::Terms{gate_.target, gate_.blocks}));
    gate.awaited.post(std::bit_cast<std::uint64_t>(
        GateReport::Awaited{index + 1, load_callers_counter(gate_.counters[index])}));
    reported_ = true;
  }

  W warp_;
  const Call<V>& call_;
  const GateArgs& gate_;
  const Routes& routes_;
  int experts_;
  int expert_ = 0;  // All before it have come.
  std::uint32_t polls_ = 0;
  LocalDeadline deadline_;
  std::uint64_t interval_ = 0;  // Of the wait, at the last check.
  bool reported_ = false;
};

template <Block B, Mover M, Variant V>
SHUTTLE_HD void run_gated_send(const B& block, M& mover, const Context<V>& context,
                               const CombineArgs& args, CombineSendScratch& scratch) {
  const auto warp = block.warp();
  const Routes& routes = args.routes;
  RowReturner returner(block, mover, context, args, scratch);
  pdl_wait();
  const Summary summary = *routes.summary;
  const Send send(context, Operation::kLowLatencyCombine, args.pending_slot);
  const Call<V>& call = send.call();
  // The next stage trusts `unsent` unless the call has failed.
  const bool valid = routes.matches(summary, context);
  if (is_leader(warp) && !send.in_order()) raise_out_of_order(call);
  if (is_leader(warp) && !valid)
    call.raise({.cause = Cause::kStaleHandle, .culprit = context.rank});
  if (!warp.all(send.allowed() && valid && returner.sends())) return;

  const int rows = ceil_div(max(summary.rows - warp_index(block), 0), returner.warps());
  const auto number = [&](int i) { return warp_index(block) + i * returner.warps(); };
  for (const int i : strided(warp, rows)) routes.unsent[number(i)] = routes.returns[number(i)];
  warp.sync();

  GateWatcher gate(warp, call, args);
  // Each search starts after the last find, so that none walks over all the rows before that again.
  for (int start = 0; !gate.is_open();) {
    const auto at = [&](int i) -> Return& { return routes.unsent[number(wrap(start + i, rows))]; };
    const int found = find_first(warp, rows, [&](int i) {
      const int row = at(i).row;
      return row != Return::kSent &&
             (SHUTTLE_FAULT(row_sent_before_its_counter) || gate.is_written(row));
    });
    if (found < 0) {
      if (!gate.keep_waiting()) return;
      continue;
    }
    const Return back = at(found);
    warp.sync();  // What one thread acquired now holds for the whole warp, and all have read
                  // `back`.
    if (is_leader(warp)) at(found).row = Return::kSent;
    for (PieceIterator piece(args.split, 0, 1); piece.row() == 0; piece.advance()) {
      if (!returner.send(call, back, *piece)) return;
    }
    start = wrap(start + found + 1, rows);
    gate.note_row_sent();
  }
  // The next stage uses the send buffer from its start.
  if (!SHUTTLE_FAULT(send_buffer_not_freed_after_the_gate) && !returner.free_all_slots(call))
    return;
  // No sooner: the next stage's blocks would take the SMs of the kernel that this one awaits.
  pdl_launch_dependents();
  if (is_leader(warp)) count_traffic(context, returner.traffic());
}

}  // namespace shuttle::protocol::low_latency
