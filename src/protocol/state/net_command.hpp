// The put, which is a port's only operation, and the FIFO through which stages hand puts to a proxy
// thread.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <new>
#include <optional>
#include <type_traits>

#include "protocol/base/atomics.hpp"
#include "protocol/base/limits.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol {

/// Adds an amount to one of the receiver's signals once the put's own bytes have landed, as
/// NVSHMEM's put-with-signal does. `SignalOrder` tells what it says about other puts. The signal's
/// index and the amount fit a NIC's 32 bits of immediate data.
struct SignalOp {
  static constexpr int kAmountBits = 18;
  static constexpr int kAmounts = 1 << kAmountBits;
  static constexpr int kSignals = 1 << (32 - kAmountBits);

  std::uint32_t bits = 0;  // 0 means no operation: signal 0 is never used.

  SHUTTLE_HD static constexpr SignalOp of(int index, int amount = 1) {
    return {static_cast<std::uint32_t>(index) << kAmountBits | static_cast<std::uint32_t>(amount)};
  }
  [[nodiscard]] SHUTTLE_HD constexpr bool empty() const { return bits == 0; }
  [[nodiscard]] SHUTTLE_HD constexpr int index() const {
    return static_cast<int>(bits >> kAmountBits);
  }
  [[nodiscard]] SHUTTLE_HD constexpr int amount() const {
    return static_cast<int>(bits % kAmounts);
  }
};

/// When a port promises that a put's signal also follows the bytes of the rank's earlier puts to
/// that peer, without its sender waiting for them. Those bytes may still land in any order. If
/// one of those puts fails, the signal is never raised.
enum class SignalOrder : std::uint8_t {
  kNone,
  kIfFenced,
  kAlways,
};

/// With flagged packets, a port must write each such part of a put, counted from the put's start,
/// in the order of its bytes.
inline constexpr int kPacketBytes = 4096;

/// Every put is shorter.
inline constexpr int kMaxPutBytes = 32 << 20;

/// Copies from this rank's *RDMA buffer*, the memory that its port has registered, to a peer's.
/// Offsets and sizes are multiples of 16. There may be no bytes, or no signal operation. Puts land
/// in any order, unless they are fenced.
struct Put {
  int peer;
  int bytes;
  std::int64_t from;
  std::int64_t to;
  SignalOp signal_op;
  /// It starts only once all earlier puts to the peer have landed, and before any later one.
  bool fenced = false;
};

/// A ring of puts in host memory. Any number of a rank's threads fill it, and its proxy empties it.
///
/// A command is two words, and each carries a bit that tells which lap of the ring it belongs to.
/// So a kernel needs only one fence, before both stores, and never waits for a store to reach the
/// host.
class ProxyFifo {
 public:
  static constexpr int kDepth = kProxyFifoDepth;
  static constexpr std::int64_t kMaxRdmaBytes = std::int64_t{1} << 35;

  /// Writes command `number`, counted from 0. Its release covers the bytes that the put will read.
  SHUTTLE_HD void post(std::uint64_t number, const Put& put) {
    const auto units = [](std::int64_t bytes) {
      return static_cast<std::uint64_t>(bytes) / kVectorBytes;
    };
    const std::uint64_t what = (2 * units(put.bytes) + (put.fenced ? 1 : 0)) * kMaxRanks + put.peer;
    Command& command = commands_[number % kDepth];
    command.source.post(what << 32U | units(put.from) << 1U | lap_of(number));
    command.target.write(std::uint64_t{put.signal_op.bits} << 32U | units(put.to) << 1U |
                         lap_of(number));
  }

  /// Nothing if that command has not been posted.
  [[nodiscard]] std::optional<Put> peek(std::uint64_t number) {
    Command& command = commands_[number % kDepth];
    const std::uint64_t source = command.source.read();
    const std::uint64_t target = command.target.read();
    if (source % 2 != lap_of(number) || target % 2 != lap_of(number)) return std::nullopt;
    const auto offset = [](std::uint64_t word) {
      return std::int64_t{static_cast<std::uint32_t>(word) >> 1U} * kVectorBytes;
    };
    const auto what = static_cast<std::uint32_t>(source >> 32U);
    return Put{static_cast<int>(what % kMaxRanks),
               static_cast<int>(what / kMaxRanks / 2 * kVectorBytes),
               offset(source),
               offset(target),
               {static_cast<std::uint32_t>(target >> 32U)},
               what / kMaxRanks % 2 != 0};
  }

  alignas(128) Signal taken;      // The proxy has read this many commands.
  alignas(128) Signal delivered;  // The first this many have all landed, or never will.
  RelaxedWord awaited;            // The target of the oldest put that has yet to land.
  /// Peers that may never take their puts. Nothing waits for those puts, but they are still sent.
  alignas(128) std::array<RelaxedWord, kMaxRanks> abandoned;

 private:
  struct alignas(16) Command {
    Signal source;
    RelaxedWord target;
  };

  SHUTTLE_HD static std::uint64_t lap_of(std::uint64_t number) { return (number / kDepth + 1) % 2; }

  alignas(128) std::array<Command, kDepth> commands_;
};

/// What the stages know of their port.
class PortView {
 public:
  static PortView proxied(ProxyFifo* fifo) {
    PortView view;
    view.has_proxy = view.signals_in_host_memory = true;
    new (view.state_.data()) ProxyFifo*(fifo);
    return view;
  }
  /// Only that port's device code reads `state`.
  template <typename State>
  static PortView gpu_initiated(const State& state) {
    static_assert(std::is_trivially_copyable_v<State> && sizeof(State) <= sizeof(state_) &&
                  alignof(State) <= alignof(void*));
    PortView view;
    new (view.state_.data()) State(state);
    return view;
  }

  template <typename State>
  [[nodiscard]] SHUTTLE_HD const State& state() const {
    return *reinterpret_cast<const State*>(state_.data());
  }
  /// Only with a proxy.
  [[nodiscard]] SHUTTLE_HD ProxyFifo& fifo() const { return *state<ProxyFifo*>(); }

  bool has_proxy = false;  // Otherwise the kernels issue their puts themselves.
  bool signals_in_host_memory = false;
  /// Without a proxy: whether a put may be a copy to mapped memory, made by the threads that call.
  bool copies = true;
  SignalOrder signal_order = SignalOrder::kNone;

 private:
  alignas(void*) std::array<std::byte, 40> state_{};
};

/// How far a GPU-initiated port has got with a flush. Only `peer` means anything to the caller.
struct FlushProgress {
  int peer = -1;  // One that has yet to take a put. Negative before the first poll, and at the end.
  int queue = 0;
  std::uint64_t requests = 0;
};

#ifdef __CUDACC__
/// A GPU-initiated port defines these. Each is linked with the kernels into an image of its own.
/// They leave the waiting to their callers, which have deadlines.
namespace gpu_port {
/// False, with nothing done, if the peer's queue has no room.
__device__ bool put(const PortView& port, const Put& request);
/// The whole warp calls it with the same request, which is never fenced, and gets the same answer.
__device__ bool put_by_warp(const PortView& port, const Put& request);
__device__ bool has_room(const PortView& port, int peer);
/// One poll for the rank's puts before the first such poll to land. It takes the last one's result.
__device__ FlushProgress flush(const PortView& port, FlushProgress progress);
}  // namespace gpu_port
#endif

}  // namespace shuttle::protocol
