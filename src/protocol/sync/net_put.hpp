// How a stage hands puts to its port: through the proxy's FIFO, or straight to the NIC.
#pragma once

#include <concepts>
#include <cstdint>
#include <utility>

#include "protocol/base/thread_group.hpp"
#include "protocol/state/context.hpp"

namespace shuttle::protocol {

struct SomeWarp;

/// What a stage asks of its port. `put`, `put_each` and `flush` below say what each must do.
/// `put_by_warp` also counts its bytes, since only it knows which lanes see a request.
template <typename P>
concept DevicePort = requires(const P port, const Put request, const SomeWarp& warp, int count,
                              Put (*put_at)(int), bool (*keep_waiting)(int)) {
  { port.put(request) } -> std::same_as<bool>;
  { port.put_by_warp(warp, count, put_at) } -> std::same_as<bool>;
  { port.flush(keep_waiting) } -> std::same_as<bool>;
};

/// The deadline of a wait that needs only this rank's own process, whose stops do not count.
/// On the CPU a stop is a long gap between two polls. A kernel polls on, so it also waits until the
/// watchdog has been seen to run.
class LocalDeadline {
 public:
  template <Variant V>
  [[nodiscard]] SHUTTLE_HD bool passed(const Context<V>& context) {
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
  [[nodiscard]] SHUTTLE_HD std::uint64_t waited_ns() const { return waited_; }

 private:
  std::uint64_t polled_ = 0;
  std::uint64_t waited_ = 0;
  std::uint64_t running_at_timeout_ = 0;
};

namespace detail {

/// Waits until the proxy has taken `count` commands. It needs no peer for that, so a deadline that
/// passes here means that the proxy has stopped, and no later wait is worth starting.
template <Variant V>
SHUTTLE_COLD bool await_room(const Context<V>& context, std::uint64_t count) {
  NetworkState& state = context.state().network;
  LocalDeadline deadline;
  for (std::uint64_t polls = 0; !state.taken.reached(count); back_off(++polls)) {
    // One thread at a time reads the host's word. Thousands would queue for it.
    if (state.asking.read() == 0 && state.asking.swap(1) == 0) {
      state.taken.post(context.network().port.fifo().taken.read());
      state.asking.write(0);
    }
    if (deadline.passed(context)) state.stuck.write(1);
    if (state.stuck.read() != 0) return false;
  }
  return true;
}

template <typename P, typename W, typename PutAt>
[[nodiscard]] SHUTTLE_HD bool put_by_lanes(const P& port, const W& warp, int count, PutAt put_at) {
  bool started = true;
  for (const int i : strided(warp, count)) {
    const Put request = put_at(i);
    port.context->state().network.bytes.add(request.bytes);
    started = port.put(request) && started;
  }
  return warp.all(started);
}

/// Hands puts to the proxy thread, through its FIFO.
template <Variant V>
struct ProxyPort {
  [[nodiscard]] SHUTTLE_HD bool put(const Put& request) const {
    NetworkState& state = context->state().network;
    const std::uint64_t number = state.commands.add(1);
    const std::uint64_t count =
        max<std::uint64_t>(number + 1, ProxyFifo::kDepth) - ProxyFifo::kDepth;
    if (!SHUTTLE_FAULT(command_posted_without_room)) {
      if (!state.taken.reached(count) && !await_room(*context, count)) return false;
    }
    context->network().port.fifo().post(number, request);
    return true;
  }

  template <typename W, typename PutAt>
  [[nodiscard]] SHUTTLE_HD bool put_by_warp(const W& warp, int count, PutAt put_at) const {
    return put_by_lanes(*this, warp, count, put_at);
  }

  template <typename KeepWaiting>
  [[nodiscard]] SHUTTLE_HD bool flush(KeepWaiting keep_waiting) const {
    ProxyFifo& fifo = context->network().port.fifo();
    const std::uint64_t count = context->state().network.commands.read();
    while (!fifo.delivered.reached(count)) {
      if (!keep_waiting(static_cast<int>(fifo.awaited.read()))) return false;
    }
    return true;
  }

  const Context<V>* context;
};

#if defined(__CUDA_ARCH__) && defined(SHUTTLE_GPU_PORTS)
/// Waits for room in the queue to a peer. The NICs make that without the peer's process, and they
/// empty the queue to a dead peer once their retries run out. After a failure the wait is short,
/// but leaves time for the abort message to reach the peers that live.
template <Variant V>
SHUTTLE_COLD bool await_queue(const Context<V>& context, int peer) {
  constexpr std::uint64_t kNanosAfterFailure = 100'000'000;
  State& state = context.state();
  LocalDeadline deadline;
  for (std::uint64_t polls = 0; !gpu_port::has_room(context.network().port, peer);
       back_off(++polls)) {
    if (deadline.passed(context) ||
        (deadline.waited_ns() > kNanosAfterFailure && state.failed.read() != 0)) {
      state.network.stuck.write(1);
    }
    if (state.network.stuck.read() != 0) return false;
  }
  return true;
}

/// Issues puts itself, through the port that is linked into this image.
template <Variant V>
struct GpuPort {
  [[nodiscard]] SHUTTLE_HD bool put(const Put& request) const {
    while (!gpu_port::put(context->network().port, request)) {
      if (!await_queue(*context, request.peer)) return false;
    }
    return true;
  }

  /// A NIC needs one lane for each put, so the lanes post theirs side by side. Where a put may be a
  /// copy, all lanes take part in each.
  template <typename W, typename PutAt>
  [[nodiscard]] SHUTTLE_HD bool put_by_warp(const W& warp, int count, PutAt put_at) const {
    if (count > 1 && !context->network().port.copies)
      return put_by_lanes(*this, warp, count, put_at);
    for (const int i : range(count)) {
      const Put request = put_at(i);
      if (is_leader(warp)) context->state().network.bytes.add(request.bytes);
      while (!gpu_port::put_by_warp(context->network().port, request)) {
        if (!warp.all(!is_leader(warp) || await_queue(*context, request.peer))) return false;
      }
    }
    return true;
  }

  template <typename KeepWaiting>
  [[nodiscard]] SHUTTLE_HD bool flush(KeepWaiting keep_waiting) const {
    for (FlushProgress progress;;) {
      progress = gpu_port::flush(context->network().port, progress);
      if (progress.peer < 0) return true;
      if (!keep_waiting(progress.peer)) return false;
    }
  }

  const Context<V>* context;
};
#endif

template <Variant V, typename Use>
SHUTTLE_HD bool with_port(const Context<V>& context, Use use) {
#if defined(__CUDA_ARCH__) && defined(SHUTTLE_GPU_PORTS)
  if (!context.network().port.has_proxy) return use(GpuPort<V>{&context});
#endif
  return use(ProxyPort<V>{&context});
}

}  // namespace detail

/// Starts a put of bytes that this thread has stored or acquired. False if the port is stuck.
template <Variant V>
[[nodiscard]] SHUTTLE_HD bool put(const Context<V>& context, const Put& request) {
  context.state().network.bytes.add(request.bytes);
  return detail::with_port(context, [&](DevicePort auto port) { return port.put(request); });
}

/// The same for `count` puts, which `put_at(i)` describes, of bytes that any of the warp has
/// stored.
template <Warp W, Variant V, typename PutAt>
[[nodiscard]] SHUTTLE_HD bool put_each(const W& warp, const Context<V>& context, int count,
                                       PutAt put_at) {
  warp.sync();
  return detail::with_port(
      context, [&](DevicePort auto port) { return port.put_by_warp(warp, count, put_at); });
}

/// Returns once all of the rank's puts so far have landed, or when `keep_waiting(peer)` is false.
template <Variant V, typename KeepWaiting>
[[nodiscard]] SHUTTLE_HD bool flush(const Context<V>& context, KeepWaiting keep_waiting) {
  return detail::with_port(context, [&](DevicePort auto port) { return port.flush(keep_waiting); });
}

/// The put that copies what lies at `offset` to the same offset on a rail peer.
template <Variant V>
SHUTTLE_HD Put along_rail(const Context<V>& context, int step, std::int64_t offset, int bytes,
                          SignalOp signal_op) {
  return {context.rail_peer(context.staggered_node(step)), bytes, offset, offset, signal_op};
}

}  // namespace shuttle::protocol
