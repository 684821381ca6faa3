// The window: a fixed part of each rank's segment. Rows that cannot be reached in place, because
// their tensor is not in the heap, stream through it. In a combine it holds one ring of slots for
// each peer that writes there. A dispatch keeps the rings' signals, but has slots of its own, in
// the writer's window (dispatch/send_ring.hpp).
//
// The n-th piece from one rank to another uses slot n mod slots. Each slot has a `filled` signal at
// its reader and a `freed` signal, the credit, at its writer. Warps can therefore serve one ring
// together, in any order, and both ends poll only their own memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/state/context.hpp"

namespace shuttle::protocol::throughput {

/// The most pieces that a warp takes from one ring in one step.
inline constexpr int kMaxBatch = 32;

/// How a call divides the window. Every rank derives the same from the header.
struct RingShape {
  FastDivisor slots;
  int slot_bytes;

  static constexpr RingShape fit(std::int64_t window_bytes, int ranks, int content_bytes) {
    const int slot_bytes = round_up(content_bytes, 128);
    const int most = min(kWindowSlots / ranks, kMaxSlots);
    const auto slots = min<std::int64_t>(window_bytes / ranks / slot_bytes, most);
    return {static_cast<int>(slots), slot_bytes};
  }

  /// A batch waits for all its slots at once, so it must fit the ring, with room to overlap.
  [[nodiscard]] constexpr int batch(int wanted) const {
    return max(min(min(wanted, kMaxBatch), slots / 4), 1);
  }
};

/// One call's use of a ring from local rank `writer` to local rank `reader`, in the reader's
/// window. Two local peers have one for each node that tokens come from, so that no source waits
/// for another.
template <Variant V>
class Ring {
 public:
  SHUTTLE_HD Ring(const Context<V>& context, RingShape shape, std::uint64_t stamp, int node,
                  int writer, int reader)
      : context_(context),
        shape_(shape),
        stamp_(stamp),
        node_(node),
        writer_(writer),
        reader_(reader) {}

  [[nodiscard]] SHUTTLE_HD std::byte* slot(int index) const {
    const std::int64_t number = numbered(writer_, index);
    return context_.window(reader_) + number * shape_.slot_bytes;
  }

  /// The first lap needs no credit: the reader's header said that its last call had ended.
  [[nodiscard]] SHUTTLE_HD bool writable(int index) const {
    const int laps = SHUTTLE_FAULT(slot_taken_a_lap_early) ? 2 : 1;
    return index < shape_.slots || freed(index).reached(lap_stamp(index) - laps);
  }
  SHUTTLE_HD void publish(int index) const { filled(index).post(lap_stamp(index)); }

  [[nodiscard]] SHUTTLE_HD bool readable(int index) const {
    return filled(index).reached(lap_stamp(index));
  }
  /// Returns the slot's credit, if the ring's `total` pieces will need it again.
  SHUTTLE_HD void release(int index, int total) const {
    if (index + shape_.slots < total) post_credit(freed(index), lap_stamp(index));
  }

 private:
  [[nodiscard]] SHUTTLE_HD int numbered(int local_rank, int index) const {
    return context_.rank_at(node_, local_rank) * shape_.slots + index % shape_.slots;
  }
  /// The value that the slot's signals take in this lap. It is above every value of earlier calls,
  /// whatever their shapes, and of earlier laps.
  [[nodiscard]] SHUTTLE_HD std::uint64_t lap_stamp(int index) const {
    return stamp_ + 1 + index / shape_.slots;
  }
  [[nodiscard]] SHUTTLE_HD Signal& filled(int index) const {
    return context_.peer_signals(reader_).filled[numbered(writer_, index)];
  }
  [[nodiscard]] SHUTTLE_HD Signal& freed(int index) const {
    return context_.peer_signals(writer_).freed[numbered(reader_, index)];
  }

  const Context<V>& context_;
  RingShape shape_;
  std::uint64_t stamp_;
  int node_;
  int writer_;
  int reader_;
};

}  // namespace shuttle::protocol::throughput
