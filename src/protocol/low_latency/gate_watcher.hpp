// The warp of a block that polls a gate's counters, and tells the others through the block's
// scratch. If all warps polled, the kernel that raises the counters would queue behind them.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "protocol/low_latency/arguments.hpp"
#include "protocol/sync/wait.hpp"

namespace shuttle::protocol::low_latency {

/// What a block knows of the gate.
struct GateView {
  enum Status : std::uint8_t { kClosed, kOpen, kFailed };

  BlockSignal status;
  // For each local expert: how many of its counters are awaited, and how many have come, from the
  // first on.
  PerExpert<std::int32_t> awaited;
  PerExpert<BlockSignal> come;

  /// For any one thread. The row may be read after a true answer and a barrier of the warp: the
  /// watcher acquired the counter before it posted what this acquires.
  [[nodiscard]] SHUTTLE_HD bool is_written(const GateArgs& gate, int row) {
    return row % gate.by_capacity / gate.block_rows < come[row / gate.by_capacity].read();
  }
};

template <Warp W, Variant V>
class GateWatcher {
 public:
  SHUTTLE_HD GateWatcher(const W& warp, const Call<V>& call, const CombineArgs& args,
                         GateView& view)
      : warp_(warp),
        call_(call),
        gate_(args.gate),
        view_(view),
        experts_(args.routes.placement.count(call.context().rank)) {}

  /// A barrier of the block must follow.
  SHUTTLE_HD void start(const Routes& routes) const {
    for (const int expert : strided(warp_, experts_)) {
      const int rows = gate_.by_expert ? 1 : min(max(routes.counts[expert], 0), routes.capacity());
      view_.awaited[expert] = (rows + gate_.block_rows - 1) / gate_.block_rows;
      view_.come[expert] = {};
    }
    if (is_leader(warp_)) view_.status = {};
  }

  /// Looks at each expert's next counter, and ends the wait if all have come or the call has
  /// failed.
  SHUTTLE_HD void poll() {
    bool open = true;
    bool unchanged = true;
    for (const int expert : strided(warp_, experts_)) {
      int block = view_.come[expert].read();
      while (block < view_.awaited[expert] && load(counter(expert, block)) == gate_.target) {
        view_.come[expert].post(++block);
        unchanged = false;
      }
      open &= block == view_.awaited[expert];
    }
    open = warp_.all(open);
    unchanged = warp_.all(unchanged);
    if (!is_leader(warp_)) return;
    if (open) view_.status.post(GateView::kOpen);
    if (!unchanged) return renew();
    if (!open && ++polls_ % kPollsPerCheck == 0 && !keep_waiting())
      view_.status.post(GateView::kFailed);
  }

 private:
  // A check takes a GPU as long as a poll. A CPU's polls end up sleeping, which takes far longer.
  static constexpr std::uint32_t kPollsPerCheck = W::size();

  [[nodiscard]] SHUTTLE_HD int counter(int expert, int block) const {
    return expert * gate_.blocks + block;
  }
  [[nodiscard]] SHUTTLE_HD std::uint32_t load(int counter) const {
    return load_callers_counter(gate_.counters[counter]);
  }

  SHUTTLE_HD void renew() {
    deadline_ = {};
    if (std::exchange(reported_, false)) call_.context().host_status->gate.awaited.post(0);
  }

  /// Peers wait for this rank meanwhile, and may give up first. So the host is told early which
  /// counter is awaited, and names it whichever fault ends the call.
  SHUTTLE_HD bool keep_waiting() {
    const bool expired = deadline_.passed(call_.context());
    const std::uint64_t interval = deadline_.waited_ns() / kLongWaitNanos;
    if (std::exchange(interval_, interval) < interval || expired) {
      report();
      if (aborted_by_host(call_)) return false;
      if (expired) call_.blame_itself(Phase::kGate);
      if (accept_any_abort(call_, /*remote_too=*/true)) return false;
    }
    return !call_.failed();
  }

  SHUTTLE_HD void report() {
    int expert = 0;
    while (view_.come[expert].read() == view_.awaited[expert]) ++expert;  // The gate is closed.
    const int index = counter(expert, view_.come[expert].read());
    GateReport& gate = call_.context().host_status->gate;
    gate.terms.write(std::bit_cast<std::uint64_t>(GateReport::Terms{gate_.target, gate_.blocks}));
    gate.awaited.post(std::bit_cast<std::uint64_t>(GateReport::Awaited{index + 1, load(index)}));
    reported_ = true;
  }

  W warp_;
  const Call<V>& call_;
  const GateArgs& gate_;
  GateView& view_;
  int experts_;
  // Only the leader uses these.
  std::uint32_t polls_ = 0;
  LocalDeadline deadline_;
  std::uint64_t interval_ = 0;  // Of the wait, at the last check.
  bool reported_ = false;
};

}  // namespace shuttle::protocol::low_latency
