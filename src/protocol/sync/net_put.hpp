// How a stage hands puts to its port: through the proxy's FIFO, or straight to NVSHMEM.
#pragma once

#include <cstdint>
#include <utility>

#include "protocol/base/thread_group.hpp"
#include "protocol/state/context.hpp"

namespace shuttle::protocol {

#if defined(__CUDA_ARCH__) && defined(SHUTTLE_NVSHMEM)
#define SHUTTLE_DIRECT(context, ...) \
  if ((context).network().fifo == nullptr) return __VA_ARGS__, true
#else
#define SHUTTLE_DIRECT(context, ...)
#endif

#ifdef __CUDACC__
namespace direct {
__device__ void put(const DirectPort& port, const Put& request);
__device__ void put_by_warp(const DirectPort& port, const Put& request);
__device__ void flush();
}  // namespace direct
#endif

/// The deadline of a wait that needs only this rank's proxy, which a stop of the process stops too.
/// On the CPU a stop is a long gap between two polls. A kernel polls on, so it also waits until the
/// watchdog has been seen to run.
class ProxyDeadline {
 public:
  [[nodiscard]] SHUTTLE_HD bool passed(const Context& context) {
    constexpr std::uint64_t kLongestPollNanos = 10'000'000;
    constexpr std::uint64_t kResumptionNanos = 500'000'000;
    const std::uint64_t before = std::exchange(polled_, now_ns());
    waited_ += before == 0 ? 0 : min(polled_ - before, kLongestPollNanos);
    if (waited_ <= context.timeout_ns) return false;
    const std::uint64_t running = context.host_status->running_ns.read();
    if (running_at_timeout_ == 0) running_at_timeout_ = running;
    return running == 0 || running > running_at_timeout_ + kResumptionNanos ||
           waited_ > context.timeout_ns + kLongestStopNanos;
  }

 private:
  std::uint64_t polled_ = 0;
  std::uint64_t waited_ = 0;
  std::uint64_t running_at_timeout_ = 0;
};

namespace detail {

/// Waits until the proxy has taken `count` commands. It needs no peer for that, so a deadline that
/// passes here means that the proxy has stopped, and no later wait is worth starting.
SHUTTLE_COLD bool await_room(const Context& context, std::uint64_t count) {
  NetworkState& state = context.state().network;
  ProxyDeadline deadline;
  for (std::uint64_t polls = 0; !state.taken.reached(count); back_off(++polls)) {
    // One thread at a time reads the host's word. Thousands would queue for it.
    if (state.asking.read() == 0 && state.asking.swap(1) == 0) {
      state.taken.post(context.network().fifo->taken.read());
      state.asking.write(0);
    }
    if (deadline.passed(context)) state.stuck.write(1);
    if (state.stuck.read() != 0) return false;
  }
  return true;
}

SHUTTLE_HD bool enqueue(const Context& context, const Put& request) {
  NetworkState& state = context.state().network;
  const std::uint64_t number = state.commands.add(1);
  const std::uint64_t count = max<std::uint64_t>(number + 1, ProxyFifo::kDepth) - ProxyFifo::kDepth;
  if (!SHUTTLE_FAULT(command_posted_without_room)) {
    if (!state.taken.reached(count) && !await_room(context, count)) return false;
  }
  context.network().fifo->post(number, request);
  return true;
}

}  // namespace detail

/// Starts a put of bytes that this thread has stored or acquired. False if the port is stuck.
[[nodiscard]] SHUTTLE_HD bool put(const Context& context, const Put& request) {
  context.state().network.bytes.add(request.bytes);
  SHUTTLE_DIRECT(context, direct::put(context.network().direct, request));
  return detail::enqueue(context, request);
}

/// The same for `count` puts, which `put_at(i)` describes, of bytes that any of the warp has
/// stored.
template <Warp W, typename PutAt>
[[nodiscard]] SHUTTLE_HD bool put_each(const W& warp, const Context& context, int count,
                                       PutAt put_at) {
  warp.sync();
  SHUTTLE_DIRECT(context, [&] {
    // Where the peer's memory is mapped, NVSHMEM copies with the threads that call it.
    for (const int i : range(count)) {
      const Put request = put_at(i);
      if (is_leader(warp)) context.state().network.bytes.add(request.bytes);
      direct::put_by_warp(context.network().direct, request);
    }
  }());
  bool started = true;
  for (const int i : strided(warp, count)) started = put(context, put_at(i)) && started;
  return warp.all(started);
}

/// Returns once all of the rank's puts so far have landed, or when `keep_waiting(peer)` is false.
template <typename KeepWaiting>
[[nodiscard]] SHUTTLE_HD bool flush(const Context& context, KeepWaiting keep_waiting) {
  SHUTTLE_DIRECT(context, direct::flush());
  ProxyFifo& fifo = *context.network().fifo;
  const std::uint64_t count = context.state().network.commands.read();
  while (!fifo.delivered.reached(count)) {
    if (!keep_waiting(static_cast<int>(fifo.awaited.read()))) return false;
  }
  return true;
}

#undef SHUTTLE_DIRECT

/// The put that copies what lies at `offset` to the same offset on a rail peer.
SHUTTLE_HD Put along_rail(const Context& context, int step, std::int64_t offset, int bytes,
                          SignalOp signal_op) {
  return {context.rail_peer(context.staggered_node(step)), bytes, offset, offset, signal_op};
}

}  // namespace shuttle::protocol
